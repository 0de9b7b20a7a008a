import itertools
import tomllib

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support.process import ROOT


def test_the_lock_pins_every_declared_dependency_within_its_range():
    pins = {}
    for line in (ROOT / "requirements.lock").read_text().splitlines():
        pin = Requirement(line)
        (specifier,) = pin.specifier
        assert specifier.operator == "==", line
        pins[canonicalize_name(pin.name)] = specifier.version

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for wanted in map(
        Requirement, itertools.chain(project["dependencies"], *project["optional-dependencies"].values())
    ):
        version = pins.get(canonicalize_name(wanted.name))
        assert version, f"{wanted} is not locked: run `make lock`"
        assert version in wanted.specifier, f"{wanted} is locked at {version}: run `make lock`"
