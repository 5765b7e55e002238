"""Each mistake is reported at its line, with what to do about it."""

import pytest

from tests.rules.loading import problems


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("requre: {}", "unknown key 'requre' in a rule: did you mean require?"),
        ("zzz: 1", "use one of name, when, require"),
        ("require: {gpu.temprature: 1}", "did you mean gpu.temperature?"),
        ("require: {labels.pool: a}", "did you mean label.pool?"),
        ("require: {signal.flaps: 1}", "unknown signal 'flaps': define it under signals"),
        ("when: {gpu: 1}", "did you mean gpus?"),
        ("require: {cpu.free: {mni: 1}}", "did you mean min?"),
        ("require: {cpu.free: {min: 2, max: 1}}", "min is above max"),
        ("require: {cpu.free: .nan}", "is not a number"),
        ("require: {cpu.free: {}}", "empty test"),
        ("require: {name: []}", "empty list"),
        ("require: {name: [[a]]}", "must be one value"),
        ("require: {name: ~}", "name has no value"),
        ("require: {name: *-gpu}", "put a glob that starts with * in quotes"),
        ("require: {gpu.model: ! H100}", "{not: VALUE}"),
        ("require: {gpu.model: != H100}", "{not: VALUE}"),
        ("require: {gpu.memory: {min: 80}}", "write a number and a unit"),
        ("require: {gpu.utilization: {max: 50}}", "write 0.5 for 50%"),
        ("require: {cpu.load: {missing: alow}}", "did you mean allow?"),
        ("require: [a]", "must be a mapping"),
        (r'require: {"label.a\e[2J\nb": []}', r"label.a\x1b[2j\nb has an empty list"),
        ("prefer: {low: cpu.load}", "must be a list"),
        ("prefer: [{low: cpu.load, high: cpu.free}]", "exactly one of low, high and match"),
        ("prefer: [{low: name}]", "has no order"),
        ("prefer: [{match: {}}]", "match is empty"),
        ("prefer: [{low: cpu.load, weight: -1}]", "swap low and high"),
        ("strategy: pak", "did you mean pack?"),
        ("defaults: {gpus: 1, vram: 1GiB}", "both gpus and vram"),
        ("defaults: {gpus: 1.5}", "neither a whole number of GPUs nor a share"),
        ("defaults: {cpus: -1}", "must be 0 or more"),
        ("defaults: {cpus: 1e99}", "at most"),
        ("defaults: {priority: 0.5}", "whole number"),
        ("max_runtime: 60", "is not a duration"),
        ("max_runtime: 0s", "at least 1s"),
        ("deny: false", "the message that the user will see"),
        ("deny: off", "the message that the user will see"),
        ("deny: null", "deny has no value"),
        (r'deny: "\ud83d"', "half a character"),
        (r'deny: "\UFFFFFFFF"', "use single quotes"),
        ("Name: b", "'name' is already set on line 3"),
    ],
)
def test_a_mistake_in_a_rule(setting, message):
    [problem] = problems(f"version: 1\nrules:\n  - name: a\n    {setting}\n")
    assert problem.line == 4
    assert message in problem.message


@pytest.mark.parametrize(
    ("content", "line", "message"),
    [
        ("# nothing\n", 1, "the file is empty"),
        ("rules: []", 1, "version is missing"),
        ("\nversion: 2", 2, "upgrade promalloc"),
        ("version: 1\nrules: []\nrules: []", 3, "already set on line 2"),
        ("version: 1\nrules:\n- name: a\n- name: a", 4, "another rule is named 'a'"),
        ("version: 1\nqueue:\n  hold_for: 60", 3, "is not a duration"),
        ("version: 1\nqueue:\n  max_length: 1.5", 3, "a whole number from 0"),
        ("version: 1\nqueue:\n  max_per_user: -1", 3, "a whole number from 0"),
        ("version: 1\nquotas: {team: a, gpus: 1}", 2, "must be a list"),
        ("version: 1\nquotas:\n- gpus: 1", 3, "a team, a user or both"),
        ("version: 1\nquotas:\n- {team: a, gpu_hours: 1}", 3, "gpu_hours and per go together"),
        ("version: 1\nquotas:\n- {team: a, gpu_hours: 1, per: monthly}", 3, "did you mean month?"),
        ("version: 1\nquotas:\n- {team: a, gpu_model: H100, cpus: 1}", 3, "limits only gpus and gpu_hours"),
        ("version: 1\nnodes:\n- reserve: {for: {team: a}}", 3, "add their number"),
        ("version: 1\nnodes:\n- reserve: {gpus: 0.5}", 3, "whole number of GPUs"),
        ("version: 1\nrules:\n- reclaim_unused: {below: 5%}", 3, "add after: 2h"),
        ("version: 1\nrules:\n- reclaim_unused: {below: 5, after: 1h}", 3, "such as 25%"),
        ("version: 1\nrules:\n- reclaim_unused: {warn_after: 2h, after: 1h}", 3, "warned first"),
        ("version: 1\nretention: {leases: 1h}", 2, "at least 1d"),
        ("version: 1\nprices: {H100: -1}", 2, "from 0"),
        ("version: 1\nquotas:\n- team: a", 3, "give gpus, cpus, memory or gpu_hours"),
        ("version: 1\nquotas:\n- {team: a, gpu: 1}", 3, "did you mean gpus?"),
        ("version: 1\nquotas:\n- {team: [a, b], gpus: 1}", 3, "must be one value"),
        ("version: 1\nquotas:\n- {team: a, gpus: -1}", 3, "0 or more"),
        ("version: 1\nquotas:\n- {team: a, cpus: 1e99}", 3, "for no limit, leave it out"),
        ("version: 1\nquotas:\n- {team: a, memory: 64}", 3, "a number and a unit"),
        ("version: 1\nquotas:\n- {team: a, gpus: 0}\n- {team: A, gpus: 2}", 4, "quota of gpus on line 3"),
        ("version: 1\ntelemetry:\n  selector: promalloc", 3, 'such as job="promalloc"'),
        ("version: 1\ntelemetry:\n  selector: a='b'} or up{c='d'", 3, "not a list of label matchers"),
        ("version: 1\ntelemetry:\n  stale_after: 2h", 3, "from 1s to 1h"),
        ("version: 1\ntelemetry:\n  steady_for: 2h", 3, "at most 1h"),
        ("version: 1\ntelemetry:\n  idle_below: 0B", 3, "above 0"),
        ("version: 1\ntelemetry:\n  sources: promaloc", 3, "did you mean promalloc?"),
        ("version: 1\nsignals:\n  a: {missing: 0}", 3, "needs a query"),
        ("version: 1\nsignals: {ab: {query: up}}\nrules: [{require: {signal.a: 1}}]", 3, "mean signal.ab?"),
        ("version: 1\nnodes:\n- head_eligible: maybe", 3, "use one of true, false"),
        ("version: 1\nnodes:\n- match: {cpu.free: 1}", 3, "unknown field 'cpu.free'"),
        ("version: 1\nrules:\n\t- name: a", 3, "use spaces, not tabs"),
        ("version: 1\nrules: [\n  {name: a}\nnodes: []", 4, "from line 2 on"),
        ("version:\N{NO-BREAK SPACE}1\nrules: []", 2, "no-break space"),
        ("```yaml\nversion: 1\n```", 1, "remove the ``` lines"),
        ("// mine\nversion: 1", 2, "start a comment with #"),
        ("version: 1\n---\nversion: 1", 2, "single document"),
        ("version: 1\n\n# café".encode("cp1252"), 3, "plain UTF-8"),
        ("version: 1 # éééééééé\n\n\x00", 3, "plain UTF-8"),
    ],
)
def test_a_mistake_in_the_file(content, line, message):
    [problem] = problems(content)
    assert problem.line == line
    assert message in problem.message


def _alias_bomb(opening, closing):
    levels = (f"a{n}: &a{n} {opening}{', '.join([f'*a{n - 1}'] * 9)}{closing}" for n in range(1, 40))
    return "a0: &a0 {x: y}\n" + "\n".join(levels)


TOO_MUCH = {
    "alias bomb": (_alias_bomb("[", "]"), 6, "100,000 values"),
    "merge bomb": (_alias_bomb("{<<: [", "]}"), 6, "100,000 values"),
    "alias of itself": ("version: 1\nrules: &a [*a]", 2, "100,000 values"),
    "deep brackets": ("version: 1\nrules: " + "[" * 100_000, 2, "20 levels"),
    "deep blocks": ("".join(f"{' ' * depth}a:\n" for depth in range(1000)), 20, "20 levels"),
    "deep aliases": ("- &a0 x\n" + "".join(f"- &a{n + 1} [*a{n}]\n" for n in range(999)), 20, "20 levels"),
    "oversize": ("version: 1\n" + "#" * 2**20, 1, "larger than 1MiB"),
    "long directive": ("\n%YAML 1." + "1" * 5000, 2, "remove it"),
}


@pytest.mark.parametrize("kind", TOO_MUCH)
def test_too_much_is_refused_with_a_line(kind):
    content, line, message = TOO_MUCH[kind]
    [problem] = problems(content)
    assert problem.line == line
    assert message in problem.message


def test_one_check_reports_every_problem_in_the_order_of_lines():
    found = problems("version: 1\nrules:\n- strategy: x\nnodes:\n- idle_below: 5\nother: 1")
    assert [problem.line for problem in found] == [3, 5, 6]


def test_the_report_is_bounded():
    assert len(problems("".join(f"key{number}: 1\n" for number in range(500)))) == 100
