"""A loop's body as text, which saved graphs hold."""

import math

import pytest
import torch

from fxgraft_chunking.runtime import ops
from fxgraft_chunking.runtime.program import loads

FORMAT_1 = """[1, [
    ["block", [0], {}], ["whole", [1], {}], ["aten.mm.default", [{"$Ref": 0}, {"$Ref": 1}], {}],
    ["prims.convert_element_type.default", [{"$Ref": 2}, {"$torch": "float64"}], {}],
    ["aten.clamp_max.default", [{"$Ref": 3}, Infinity], {}],
    ["aten.full.default", [[{"$Rows": 1}, 136], 2], {"device": {"$device": "cpu"}}],
    ["aten.add.Tensor", [{"$Ref": 4}, {"$Ref": 5}], {}],
    ["aten.amax.default", [{"$Ref": 6}, [-1]], {}]
], [[7, "rows", [], {"$torch": "float64"}, false]]]"""


@pytest.mark.usefixtures("no_codegen")
def test_a_body_in_the_first_format_runs_and_survives_a_round_trip():
    x, w = torch.randn(64, 8), torch.randn(8, 136)
    for text in (FORMAT_1, loads(FORMAT_1).dumps()):
        assert loads(text).steps[4].args[1] == math.inf
        [result] = ops.loop(text, [x, w], [], 64, 7)
        torch.testing.assert_close(result.float(), (x @ w).amax(-1) + 2)


def test_a_body_from_a_later_release_is_refused():
    with pytest.raises(ValueError, match="Compile the model again"):
        loads("[99, [], []]")
