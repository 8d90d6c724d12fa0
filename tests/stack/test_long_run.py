"""A mix of corpora, packed and cycled, as a language model is trained on."""

import itertools

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import transformers

import datapipes_ext as dx

from ..reference import assert_same

WEB = pa.table({"input_ids": [[1 + row % 9] * (1 + row * 7 % 50) for row in range(90)]})
CODE = pa.table({"input_ids": [[10 + row % 9] * (1 + row * 5 % 40) for row in range(20)]})


@pytest.mark.parametrize("from_files", [False, True])
def test_a_packed_mix_trains_and_resumes_across_cycles(from_files, tmp_path):
    for name, data in {"web": WEB, "code": CODE}.items():
        pq.write_table(data, tmp_path / name, row_group_size=16)

    def loader():
        sources = [dx.Table.from_arrow(WEB), dx.Table.from_arrow(CODE)]
        if from_files:
            sources = [
                dx.read_parquet(tmp_path / name, 4, shuffle=True) for name in ("web", "code")
            ]
        corpus = dx.mix(sources, weights=[3, 1])
        pipe = corpus.pack_sequences(32, 4, overflow="split", shuffle=True).join_sequences(
            attention="positions"
        )
        return dx.Loader(pipe.cycle(), num_workers=2, device="auto")

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    config = transformers.LlamaConfig(vocab_size=20, num_hidden_layers=1, **sizes)
    model, saving, resumed = transformers.LlamaForCausalLM(config), loader(), loader()
    batches = iter(saving)
    for batch in itertools.islice(batches, 35):
        model.to(batch["input_ids"].device)(**batch).loss.backward()
    assert model.lm_head.weight.grad.isfinite().all()
    resumed.load_state_dict(saving.state_dict())
    assert_same(list(itertools.islice(resumed, 30)), list(itertools.islice(batches, 30)))
