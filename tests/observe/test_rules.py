"""A rule that is not listed would be missing from the docs, the metrics and IGNORE_FINDINGS."""

import ast

from proxy.observe import rules
from proxy.observe.findings import Rule
from tests.support.process import ROOT


def test_every_declared_rule_is_listed_under_a_name_of_its_own():
    declared = [value for value in vars(rules).values() if isinstance(value, Rule)]
    assert [rule.name for rule in declared if rules.RULES.get(rule.name) is not rule] == []


def test_no_rule_is_made_but_those_that_are_listed():
    """So whatever a check fires, in a test or not, is listed."""
    made_in = [
        str(path.relative_to(ROOT))
        for path in ROOT.glob("proxy/**/*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Call) and ast.unparse(node.func).rpartition(".")[2] == "Rule"
    ]
    assert made_in == ["proxy/observe/rules.py"] * len(rules.RULES)
