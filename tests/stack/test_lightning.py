import lightning
import pytest
import torch

import datapipes_ext as dx

from ..reference import assert_same


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = torch.nn.Embedding(20, 1)
        self.seen = []

    def training_step(self, batch):
        self.seen.append(batch["id"].tolist())
        data, mask = batch["items"]
        return (self.layer(data)[..., 0] * mask).sum().square()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def fit(folder, workers, checkpoint=None, **saving):
    table = dx.Table.from_rows({"id": row, "items": [row] * (row % 3)} for row in range(20))
    pipe = table.sample_batches(4, shuffle=True).pad_nested(mask=True)
    saver = lightning.pytorch.callbacks.ModelCheckpoint(folder, "{step}", save_top_k=-1, **saving)
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=3, logger=False, enable_progress_bar=False, callbacks=[saver]
    )
    trainer.fit(model := Model(), dx.Loader(pipe, num_workers=workers), ckpt_path=checkpoint)
    return model


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    ("step", "saving"),
    [(7, {"every_n_train_steps": 1}), (5, {"every_n_train_steps": 1}), (5, {})],
    ids=["in an epoch", "at its last step", "after it"],
)
def test_a_checkpoint_resumes_exactly(tmp_path, workers, step, saving):
    whole = fit(tmp_path / "whole", workers, **saving)
    assert len(whole.seen) == 15 and whole.seen[:5] != whole.seen[5:10]
    resumed = fit(tmp_path / "resumed", workers, tmp_path / f"whole/step={step}.ckpt")
    assert resumed.seen == whole.seen[step:]
    assert_same(resumed.state_dict(), whole.state_dict())
