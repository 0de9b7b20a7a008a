import pytest

from proxy.runtime.allow_list import allowed_target, parse_entry

ENTRIES = "10.0.0.0/24:8000-8007 [fd00::/64]:8000 Prefill-0.svc:8000 0.0.0.0/0:9000 [::/0]:9000"
ALLOWED = tuple(map(parse_entry, ENTRIES.split()))


def test_listed_targets_are_dialled_in_their_standard_form():
    for text, target in {
        "10.0.0.5:8000": ("10.0.0.5", 8000),
        "HTTP://10.0.0.255:8007/": ("10.0.0.255", 8007),
        "[::ffff:10.0.0.5]:8000": ("10.0.0.5", 8000),
        "[FD00:0::5]:8000": ("fd00::5", 8000),
        "PREFILL-0.svc.:8000": ("prefill-0.svc", 8000),
    }.items():
        assert allowed_target(ALLOWED, text) == target


def test_every_other_spelling_name_and_port_is_denied():
    denied = """
        10.0.1.5:8000 10.0.0.5:7999 10.0.0.5:8008 10.0.0.5 10.0.0.5:08000 10.0.0.5:+8000 10.0.0.5:73536
        010.0.0.5:8000 10.5:8000 0xa.0.0.5:8000 167772165:8000 10.0.0.5.example:8000 10.0.0.\uff15:8000
        10.0.0.5:8000@other:8000 other@10.0.0.5:8000 10.0.0.5:8000/path 10.0.0.5:8000#x https://10.0.0.5:8000
        [fd00::5%eth0]:8000 fd00::5:8000 [fd01::5]:8000 [::10.0.0.5]:8000 [::ffff:10.0.1.5]:8000
        prefill-0.svc:8001 prefill-0:8000 x.prefill-0.svc:8000 prefill-0.svc.x:8000 unix:/run/w.sock :8000
        localhost:9000 0:9000 0.0.0.0:9000 [::]:9000 [::ffff:0.0.0.0]:9000
    """
    for text in [*denied.split(), "", "10.0.0.5:8000\n", "10.0.0.5\0:8000"]:
        assert allowed_target(ALLOWED, text) is None, text


def test_an_unclear_entry_is_refused():
    for entry in ("10.0.0.5", "a:0", "a:65536", "a:9-8", "*:80", "0x7f.1:80", "10.0.0.0/33:80", "::1:80"):
        with pytest.raises(ValueError, match=r"entry|port"):
            parse_entry(entry)
