"""`join_sequences(model=...)` with the kernels and the rounding of a real GPU."""

import pytest
import torch

import datapipes_ext as dx

from ..sequences import test_probing as modules

pytestmark = pytest.mark.cuda
DTYPES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)


@DTYPES
@pytest.mark.parametrize("kind", [modules.Causal, modules.Encoder, modules.NeedsBoundaries])
def test_a_module_runs_on_its_form(kind, dtype):
    model = kind().to("cuda", dtype).eval()
    generator = torch.cuda.get_rng_state()
    join = dx.JoinSequences(model=model)
    assert torch.equal(generator, torch.cuda.get_rng_state())
    inputs = join(dx.to_device(dx.pack_nested(modules.DOCUMENTS), "cuda"))
    inputs.pop("labels", None)
    found = model(**inputs)[0].view(-1, 20)
    alone = [torch.tensor([ids], device="cuda") for ids in modules.DOCUMENTS]
    expected = torch.cat([modules.Causal.forward(model, ids)[0] for ids in alone])
    torch.testing.assert_close(found, expected, atol=0.05, rtol=0.05)


@DTYPES
@pytest.mark.parametrize(
    "kind", [modules.IgnoresTheMask, modules.LeaksALittle, modules.IgnoresPositions]
)
def test_a_module_that_leaks_is_refused(kind, dtype):
    with pytest.raises(ValueError, match="Pad its batches instead"):
        dx.JoinSequences(model=kind().to("cuda", dtype))


@pytest.mark.parametrize("width", [64, 2048])
@pytest.mark.parametrize("name", ["llama", "mixtral", "gemma2"])
def test_common_architectures_pass_in_bfloat16(name, width):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": width, "intermediate_size": 2 * width, "num_hidden_layers": 8}
    heads = {"num_attention_heads": 8, "num_key_value_heads": 4}
    config = transformers.AutoConfig.for_model(name, vocab_size=4096, **sizes, **heads)
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    documents = [torch.randint(3, 4096, [size]).tolist() for size in (40, 7, 90)]
    inputs = dx.to_device(dx.join_sequences(documents, model=model), "cuda")
    with torch.no_grad():
        found = model(**inputs).logits[0].float()
        alone = [model(torch.tensor([ids], device="cuda")).logits[0] for ids in documents]
    expected = torch.cat(alone).float()
    assert ((found - expected).norm(dim=-1) / expected.norm(dim=-1)).median() < 0.1
