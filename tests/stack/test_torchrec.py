import pytest
import torch

import datapipes_ext as dx

from ..recipes import run_recipe


def test_text_in_parquet_and_a_request_feed_an_embedding_bag_collection():
    torchrec = pytest.importorskip("torchrec", reason="`make test-stack` installs it")
    names = run_recipe("TorchRec")
    encoders, rows = names["encoders"], names["logs"].to_pylist()
    bags = torchrec.EmbeddingBagCollection(
        [
            torchrec.EmbeddingBagConfig(len(encoder), 4, name=key, feature_names=[key])
            for key, encoder in encoders.items()
        ]
    )
    pooled = bags(torchrec.KeyedJaggedTensor(**names["batch"]["sparse"]))
    for key, encoder in encoders.items():
        weight = bags.embedding_bags[key].weight
        lists = [(row[key] or []) if key == "viewed" else [row[key]] for row in rows]
        expected = [weight[dx.encode(values, encoder)].sum(0) for values in lists]
        torch.testing.assert_close(pooled[key], torch.stack(expected))

    request = dx.to_keyed_jagged(dx.encode(rows[1:2], encoders), encoders)
    served = bags(torchrec.KeyedJaggedTensor(**request))
    torch.testing.assert_close(served.values(), pooled.values()[1:2])

    pooled.values().sum().backward()
    used = bags.embedding_bags["viewed"].weight.grad[:, 0]
    assert used.tolist() == [0, 0, 2, 2, 2, 1, 1]
