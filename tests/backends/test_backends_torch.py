"""PyTorch's own kernels, and the losses that docs/pytorch.md lists."""

import pytest

import opbench
from opbench.errors import OpbenchError
from opbench.ops import builtin_names

torch = pytest.importorskip("torch")


def test_every_operator_has_a_kernel_and_what_pytorch_lacks_is_skipped(cli, write):
    write(
        "ops.py", "import opbench\n@opbench.operator(inputs={'x': '...'}, outputs={'y': '...'})\ndef own(x): return x"
    )
    entries = [f"{{op: {name}{', shape: [1, 2, 6, 16]' * name.startswith('attention')}}}" for name in builtin_names()]
    entries += [
        "{op: geglu_grad, dim: 0, approximate: erf, activate_left: true, dtype: [float16, bfloat16]}",
        "{op: geglu, dim: 0, approximate: erf, activate_left: true, dtype: [float16, bfloat16]}",
        "{op: layernorm_grad, epsilon: 0.1, dtype: [float16, bfloat16], inputs: {x: {layout: padded}}}",
        "{op: cumsum, axis: 0}",
        "{op: cumsum, name: lacks, dtype: float16, outputs: {y: {dtype: float32}}}",
        "{op: rmsnorm, name: lacks, outputs: {inv_rms: true}}",
        "{op: layernorm, name: lacks, inputs: {gamma: {dtype: float16}}}",
        "{op: own, name: lacks}",
    ]
    cases = write("c.yaml", f"shape: [6, 70]\ndtype: float32\ncases: [{', '.join(entries)}]")
    outcome = cli("run", cases, "--backend", "torch", "--ops", "ops.py", "--json", "-")
    statuses = {case["id"]: case["status"] for case in outcome.json["cases"]}
    assert statuses == {name: "skip" if "/lacks" in name else "pass" for name in statuses}
    assert outcome.code == 0


def test_an_unusable_device_is_refused():
    with pytest.raises(OpbenchError, match="--device nowhere: PyTorch cannot use it"):
        opbench.check("cumsum", lambda x: x, shape=[3], dtype="float32", arrays="torch", device="nowhere")


@pytest.mark.skipif(not torch.__version__.startswith("2.13."), reason="the documented losses are those of 2.13")
class TestDocumentedLosses:
    def test_parameter_gradients_are_summed_in_16_bits(self):
        norm = torch.nn.LayerNorm(8, dtype=torch.bfloat16)
        norm(torch.ones(1 << 17, 8, dtype=torch.bfloat16)).sum().backward()
        assert norm.bias.grad[0] <= 256 * torch.get_num_threads() < 1 << 17

    def test_statistics_are_saved_in_16_bits(self):
        x = torch.tensor([[1000, 1000, 1000, 1004]], dtype=torch.bfloat16)
        assert torch.native_layer_norm(x, [4], torch.ones(4, dtype=torch.bfloat16), None, 1e-5)[1] == 1000

    def test_softmax_rounds_twice_along_other_axes(self):
        x = torch.tensor([[0, 0], [-1, -1], [-2, -2]], dtype=torch.bfloat16)
        weights = x.float().exp()
        assert torch.equal(x.softmax(0), (weights.bfloat16() / weights.sum(0)).bfloat16())
        assert not torch.equal(x.softmax(0), x.double().softmax(0).bfloat16())
