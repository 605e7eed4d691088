import pytest

import tropc
from tests.models import normal, parse
from tropc.inspection import inspect_model, with_energy
from tropc.profiling.estimates import modelled_instructions
from tropc.profiling.prices import read_prices

TABLE = """
[nodes.mine]
add = { float32 = 1 }
multiply = { float32 = 10 }
instruction = 100
memory = { 64 = 8, larger = 80 }
"""


def picojoules(estimate):
    return pytest.approx(
        [1e12 * estimate[f"{part}_joules"] for part in ("arithmetic", "memory", "instruction")]
    )


@pytest.fixture
def table(tmp_path):
    def table(content):
        (tmp_path / "prices.toml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / "prices.toml"

    return table


def test_the_estimate_of_a_layer_follows_from_the_published_prices(save):
    model = parse(
        """m (float[1,32,32,32] x) => (float y) {
            y = ai.tropc.TropicalConv <window="max", channel="max", pads=[1,1,1,1]> (x, w)
        }""",
        w=normal(32, 32, 3, 3),
    )
    estimates = with_energy(inspect_model(save(model)), read_prices())["estimated_energy"]
    outputs = 32**3
    pairs, words = outputs * 32 * 9, (2 * outputs + 32 * 32 * 9) / 2  # both lie in the megabyte
    steps = 2 * pairs - outputs
    assert [steps * 0.9, words * 100, (steps / 4 + words / 2) * 70] == picojoules(
        estimates["45 nm"]["compiled"]
    )
    assert [steps * 0.38, words * 14, (steps / 4 + words / 2) * 30] == picojoules(
        estimates["7 nm"]["compiled"]
    )
    ordinary = [pairs * 3.7 + (pairs - outputs) * 0.9, words * 100, (pairs / 4 + words / 2) * 70]
    assert ordinary == picojoules(estimates["45 nm"]["ordinary"])
    assert estimates["45 nm"]["ordinary"]["joules"] == pytest.approx(sum(ordinary) * 1e-12)


def test_narrow_numbers_take_fewer_instructions_and_their_wide_sums_none():
    nothing = dict.fromkeys(("add", "compare", "multiply"), 0)
    tropical = {"int8": nothing | {"add": 160, "compare": 160}}
    ordinary = {"int8": nothing | {"multiply": 160}, "int32": nothing | {"add": 164}}
    assert modelled_instructions({"operations": tropical, "moved_bytes": 0}, 16) == 20
    assert modelled_instructions({"operations": ordinary, "moved_bytes": 0}, 16) == 11


def test_a_copy_takes_its_loads_and_stores():
    assert modelled_instructions({"operations": {}, "moved_bytes": 160}, 16) == 10


def test_a_users_table_replaces_every_price(hostile, table):
    report = tropc.profile(hostile, device="emulator", energy_table=table(b"\xef\xbb\xbf" + TABLE.encode()))
    first, second, *_ = report["bundles"][0]["layers"]
    assert list(first["estimated_energy"]) == ["mine"]
    # The model's weights are 128 bytes, and a layer's tensors 64.
    assert picojoules(first["estimated_energy"]["mine"]["compiled"]) == [
        32 + 24,
        8 * 80 + 8 * 8,
        (56 / 4 + 128 / 16) * 100,
    ]
    executed = [320 + 24, 8 * 80 + 8 * 8, 100 * sum(second["instructions"].values())]
    assert executed == picojoules(second["estimated_energy"]["mine"]["executed"])
    model = report["energy_model"]
    assert model["nodes"]["mine"]["assumed"] == ["compare.float32", "shift.float32", "other.float32"]
    assert "'compare', 'shift', 'other'" in model["assumptions"][-1]
    assert "Jouppi" not in str(report)


def test_only_the_published_prices_pass_for_published():
    for name, node in read_prices().nodes.items():
        sourced = {key for key in node.picojoules if key not in node.assumed and not key.startswith("memory")}
        types = ("int8", "int32", "float16", "float32")
        published = {f"{kind}.{dtype}" for kind in ("add", "multiply") for dtype in types}
        assert sourced == published | ({"instruction"} if name == "45 nm" else set())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no section"),
        (TABLE.replace("= 100", "= 0,5"), "not valid TOML.*line 5"),
        (TABLE.encode("utf-16"), "not UTF-8"),
        (TABLE.replace("add =", "adds ="), "unknown key 'adds'"),
        (TABLE.replace("float32 = 1 ", "fp32 = 1 "), "unknown key 'fp32'.*float32"),
        (TABLE.replace("[nodes.mine]", "[mine]"), "unknown key 'mine'"),
        (TABLE.replace("{ float32 = 1 }", "1"), "add of node 'mine' must be a table"),
        (TABLE.replace("64 =", "32KB ="), "sizes in bytes.*'32KB'"),
        (TABLE.replace(", larger = 80", ""), "no price for memory.larger"),
        (TABLE.replace("instruction = 100", ""), "no price for instruction"),
        (TABLE.replace("float32 = 10", "int8 = 10"), "no price for multiply.float32, which this model needs"),
        (TABLE + "assumed.instruction = 1", "instruction twice"),
        ("assumptions = 'one'" + TABLE, "list of strings"),
        *(
            (TABLE.replace("= 100", f"= {bad}"), "instruction .* must be a number")
            for bad in ("-1", "nan", "true", "'1'")
        ),
    ],
)
def test_a_wrong_table_is_refused_by_name(hostile, table, content, message):
    with pytest.raises(tropc.TropcError, match=f"prices.toml: .*{message}"):
        tropc.profile(hostile, device="emulator", energy_table=table(content))


def test_the_peak_of_tensors_counts_what_a_view_or_a_skip_keeps_alive(save):
    model = parse(
        """m (float[4,4] x) => (float y) {
            a = MatMul (x, w)  t = Transpose (a)  b = MatMul (x, w)  c = MatMul (b, w)  y = MatMul (c, t)
        }""",
        w=normal(4, 4),
    )
    assert inspect_model(save(model))["peak_tensor_bytes"] == 3 * 64
