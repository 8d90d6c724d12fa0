"""`TrainerMixin`: the methods of `Trainer` that change when its datasets are pipes."""

import copy
import inspect
import math
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from ..datapipes import IterPipe, MapPipe
from ..datapipes.tabular import Table
from ..loader import Loader
from .evaluation import Evaluation

if TYPE_CHECKING:
    _Trainer = Any
else:
    _Trainer = object


class TrainerMixin(_Trainer):  # type: ignore[misc]
    """Lets `Trainer`, or TRL's `SFTTrainer`, take pipes of batches as its datasets.

    Put it first among the bases, as in ``class Trainer(TrainerMixin, transformers.Trainer)``, and
    pass pipes as `train_dataset` and `eval_dataset`. Their batches reach the model as they are, so
    the batch sizes, the collator and the options that prepare a dataset are not used.

    Each checkpoint holds the state of the loader, and resumes on any number of ranks. Evaluation
    reads each row once, and its loss is the mean over all labels. Other datasets work as before.
    """

    _train_loader: Loader | None = None
    _checkpoint: str | None = None
    _resumes_at: tuple[int, int | None] | None = None  # the epoch, and its steps that are done
    _evaluation: Evaluation | None = None

    def __init__(self, *arguments: Any, **options: Any) -> None:
        named = inspect.signature(super().__init__).bind(*arguments, **options).arguments | options
        given = {name: named.get(name) for name in ("train_dataset", "eval_dataset")}
        pipes = {name: data for name, data in given.items() if _holds_pipes(data)}
        if pipes and hasattr(super(), "_prepare_dataset"):
            import datasets  # TRL, which needs it anyway, insists on one of its datasets here

            self._stand_in = datasets.Dataset.from_dict({"input_ids": [[0]], "labels": [[0]]})
            arguments = tuple(self._stand_in if _holds_pipes(each) else each for each in arguments)
            options |= dict.fromkeys(pipes.keys() & options, self._stand_in)
        super().__init__(*arguments, **options)
        self.__dict__.update(pipes)

    def _prepare_dataset(self, dataset: Any, *arguments: Any, **options: Any) -> Any:
        if dataset is getattr(self, "_stand_in", None) or _is_pipe(dataset):
            return dataset
        return super()._prepare_dataset(dataset, *arguments, **options)

    def _loader(self, pipe: Any, **options: Any) -> Loader:
        args = self.args
        parallelism = getattr(self.accelerator, "parallelism_config", None)
        if getattr(parallelism, "non_data_parallel_size", 1) > 1 or self.get_tp_size() > 1:
            raise ValueError(
                "TrainerMixin gives each rank other rows, but under tensor, context or sequence "
                "parallelism some ranks need the same. Return Loader(pipe, distributed=group) from "
                "get_train_dataloader instead."
            )
        return Loader(
            pipe,
            num_workers=args.dataloader_num_workers,
            seed=args.seed if args.data_seed is None else args.data_seed,
            prefetch=args.dataloader_prefetch_factor or 2,
            multiprocessing_context=getattr(args, "dataloader_multiprocessing_context", None),
            **options,
        )

    def _prepare_inputs(self, inputs: Any) -> Any:
        if self.args.n_gpu > 1 and "cu_seq_lens_q" in inputs:
            raise ValueError(
                "This process sees several GPUs, so Trainer would split each batch among them, "
                "which the boundaries of packed documents do not survive. Start it with torchrun."
            )
        return super()._prepare_inputs(inputs)

    # Training

    def get_train_dataloader(self) -> Any:
        if not _is_pipe(self.train_dataset):
            self._train_loader = None
            return super().get_train_dataloader()
        self._train_loader = self._loader(
            self.train_dataset,
            device=self.args.device,
            persistent_workers=self.args.dataloader_persistent_workers,
        )
        return self._train_loader

    def _inner_training_loop(self, batch_size: int | None = None, **options: Any) -> Any:
        self._checkpoint, self._resumes_at = options.get("resume_from_checkpoint"), None
        return super()._inner_training_loop(batch_size=batch_size, **options)

    def _save_rng_state(self, output_dir: str) -> None:
        # Every rank calls this, before the checkpoint counts as whole.
        super()._save_rng_state(output_dir)
        if self._train_loader is not None:
            saved = {
                "loader": self._train_loader.state_dict(),
                "global_step": self.state.global_step,
                "ranks": self.args.world_size,
            }
            torch.save(saved, _state_file(output_dir, self.args.process_index))

    def _read_saved(self, checkpoint: str) -> dict[str, Any]:
        """This rank's own state, with which a stream resumes sooner, or else that of rank 0."""
        files = [_state_file(checkpoint, rank) for rank in (0, self.args.process_index)]
        states = [torch.load(file) for file in files if file.exists()]
        if not states:
            raise FileNotFoundError(
                f"{files[0]} is missing, so the rows that are left are not known. To start the "
                "epoch again, set ignore_data_skip=True."
            )
        return states[-1 if states[0]["ranks"] == self.args.world_size else 0]  # type: ignore[no-any-return]

    def set_initial_training_values(self, args: Any, dataloader: Any, *more: Any) -> Any:
        """Load the loader's state, and count the steps anew, since the ranks may have changed."""
        values = super().set_initial_training_values(args, dataloader, *more)
        loader = self._train_loader
        if loader is None or self._checkpoint is None or args.ignore_data_skip:
            return values
        if not hasattr(super(), "get_resumed_dataloader"):
            raise RuntimeError("TrainerMixin needs a newer transformers to resume a checkpoint.")
        saved = self._read_saved(self._checkpoint)
        epochs, updates, *counts, steps, max_steps = values
        loader.load_state_dict(saved["loader"])
        try:
            left = loader.steps_left
        except TypeError:  # the pipe has no length, so Trainer counts on to max_steps
            self._resumes_at = loader.epoch, None
            return values
        epoch, left = (loader.epoch, left) if left else (loader.epoch + 1, steps)
        accumulated = args.gradient_accumulation_steps
        after_this_epoch = saved["global_step"] + math.ceil(left / accumulated)
        if args.max_steps > 0:
            epochs = epoch + 1 + math.ceil(max(max_steps - after_this_epoch, 0) / updates)
        else:
            max_steps += after_this_epoch - (epoch + 1) * updates
        steps = max(steps, left)
        self._resumes_at = epoch, (steps - left) // accumulated * accumulated
        return epochs, math.ceil(steps / accumulated), *counts, steps, max_steps

    def _init_training_state(self, *arguments: Any, **options: Any) -> tuple[int, int]:
        counted: tuple[int, int] = super()._init_training_state(*arguments, **options)
        epoch, steps = self._resumes_at or counted
        return epoch, counted[1] if steps is None else steps

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if self._resumes_at is None:
            return super().get_resumed_dataloader(dataloader, num_batches)
        return dataloader  # its state has been loaded

    # Evaluation

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        data = self.eval_dataset if eval_dataset is None else eval_dataset
        data = self.eval_dataset[data] if isinstance(data, str) else data
        if not _is_pipe(data):
            return super().get_eval_dataloader(eval_dataset)
        return self.get_test_dataloader(data)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        if not _is_pipe(test_dataset):
            return super().get_test_dataloader(test_dataset)
        shifts_labels = getattr(self, "_loss_shifts_labels", False)
        return Evaluation(self._loader(test_dataset, even=False), self.accelerator, shifts_labels)

    def evaluation_loop(self, dataloader: Any, *arguments: Any, **options: Any) -> Any:
        if not isinstance(dataloader, Evaluation):
            return super().evaluation_loop(dataloader, *arguments, **options)
        # Each rank is to give the loss of its own batch, and `prediction_step` one for each row.
        args = copy.copy(self.args)
        args.average_tokens_across_devices, args.per_device_eval_batch_size = False, 1
        changed = {"args": args, "gather_function": dataloader.gather, "_evaluation": dataloader}
        if args.batch_eval_metrics and (compute := self.compute_metrics):
            changed["compute_metrics"] = lambda prediction, compute_result: compute(
                prediction, compute_result=dataloader.is_last_step
            )
        before = {name: getattr(self, name) for name in changed}
        self.__dict__.update(changed)
        try:
            output = super().evaluation_loop(dataloader, *arguments, **options)
        finally:
            self.__dict__.update(before)
        if (loss := dataloader.mean_loss()) is not None:
            output.metrics[f"{options.get('metric_key_prefix', 'eval')}_loss"] = loss
        # TRL keeps these for each step, and would take their plain mean.
        kept = getattr(self, "_metrics", {}).get("eval", {})
        for name in kept.keys() & {"entropy", "mean_token_accuracy"}:
            kept[name] = [dataloader.mean_over_steps(kept[name])]
        return output._replace(num_samples=dataloader.rows)

    def prediction_step(self, model: Any, inputs: Any, *arguments: Any, **options: Any) -> Any:
        loss, *outputs = super().prediction_step(model, inputs, *arguments, **options)
        if self._evaluation is not None and loss is not None:
            loss = self._evaluation.add_loss(loss)
        return loss, *outputs


def _is_pipe(data: Any) -> bool:
    if isinstance(data, Table | Loader):
        raise TypeError(
            f"TrainerMixin needs a pipe of batches, but got a {type(data).__name__}. Pass one such "
            "as table.sample_batches(8).map(collate); the trainer makes its own Loader."
        )
    return isinstance(data, IterPipe | MapPipe)


def _holds_pipes(data: Any) -> bool:
    return any(map(_is_pipe, data.values() if isinstance(data, Mapping) else [data]))


def _state_file(folder: str, rank: int) -> Path:
    return Path(folder, f"loader_{rank}.pt")
