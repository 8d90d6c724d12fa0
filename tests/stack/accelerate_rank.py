"""One rank of test_accelerate.py."""

import json
import runpy
import sys
from pathlib import Path

from accelerate import Accelerator, DataLoaderConfiguration
from torch.utils.data import DataLoader

import datapipes_ext as dx

accelerator = Accelerator(cpu=True)
sharding = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(dispatch_batches=False))
rows = range(24)
pipe = dx.as_datapipe(rows).sample_batches(3, shuffle=True).pad_nested()


def planned(**options):
    return DataLoader(rows, batch_sampler=dx.BatchPlanner(rows, 3, shuffle=True, **options))


def read(loader):
    try:
        return [row for batch in loader for row in batch.flatten().tolist()]
    except RuntimeError as error:
        return str(error)


report = {
    "Loader": read(accelerator.prepare(dx.Loader(pipe, num_workers=1))),
    "planner for one rank": read(accelerator.prepare(planned(distributed=False))),
    "skipped": read(accelerator.skip_first_batches(dx.Loader(pipe), 1)),
    "planner": read(accelerator.prepare(planned())),
    "pipe": read(accelerator.prepare(DataLoader(pipe, None))),
    "shuffle": read(sharding.prepare(DataLoader(dx.as_datapipe(rows).shuffle(), 2))),
    "dispatched shuffle": read(accelerator.prepare(DataLoader(dx.as_datapipe(rows).shuffle(), 2))),
    "pipe in workers": read(sharding.prepare(DataLoader(pipe, 1, num_workers=2))),
}
recipes = runpy.run_path(Path(__file__).parents[1] / "recipes.py")
trained = recipes["run_recipe"]("Accelerate with a schedule")
report |= {"rates": trained["rates"], "weights": trained["llama"].lm_head.weight.tolist()}
Path(sys.argv[1], f"{accelerator.process_index}.json").write_text(json.dumps(report))
accelerator.end_training()
