"""Resuming a Trainer from every checkpoint gives the rest of the uninterrupted run."""

import logging

import pytest
import torch

import ddpsync
from ddpsync import Loader, Spec
from tests.helpers import everyone, joined
from tests.integrations.lightning_package import lightning

pytestmark = pytest.mark.filterwarnings("ignore")


class Numbered:
    """Sample i of epoch e is 100 * e + i. The epochs' lengths go round."""

    def __init__(self, *lengths):
        self.lengths = lengths

    def set_epoch(self, epoch):
        self.samples = range(100 * epoch, 100 * epoch + self.lengths[epoch % len(self.lengths)])

    def __iter__(self):
        return iter(self.samples)


class Stream(Numbered, torch.utils.data.IterableDataset):
    pass


def sampled(*lengths):
    return Loader(range(2000), sampler=Numbered(*lengths))


class Module(lightning.LightningModule):
    """Logs each batch and validation with its place."""

    def __init__(self, build, estimates=False):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))
        self.build, self.estimates = build, estimates
        self.batches, self.validations = [], []

    def train_dataloader(self):
        return self.build()

    def val_dataloader(self):
        return Loader(range(2), training=False)

    def training_step(self, batch, batch_idx):
        samples = torch.cat(batch if isinstance(batch, list) else [batch]).tolist()
        self.batches.append((self.current_epoch, self.global_step, batch_idx, samples))
        return self.weight.sum()

    def validation_step(self, batch):
        pass

    def on_validation_end(self):
        self.validations.append(self.global_step)

    def configure_optimizers(self):
        assert not self.estimates or self.trainer.estimated_stepping_batches
        return torch.optim.SGD(self.parameters(), lr=0.1)


class SaveEverywhere(lightning.Callback):
    """Saves in each hook in which ModelCheckpoint may."""

    def __init__(self, folder):
        self.folder = folder

    def save(self, trainer, kind):
        trainer.save_checkpoint(self.folder / f"{kind}={trainer.global_step}.ckpt")

    def on_train_batch_end(self, trainer, *_):
        if not trainer.fit_loop._should_accumulate():
            self.save(trainer, "step")

    def on_validation_end(self, trainer, module):
        self.save(trainer, "validated")

    def on_train_epoch_end(self, trainer, module):
        self.save(trainer, "end")


def fit(module, folder, checkpoint=None, **options):
    logging.getLogger(lightning.__name__).setLevel(logging.ERROR)
    lightning.Trainer(
        accelerator="cpu",
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        enable_checkpointing=False,
        callbacks=folder and SaveEverywhere(folder),
        num_sanity_val_steps=0,
        **options,
    ).fit(module, ckpt_path=checkpoint)
    return module


def step_of(checkpoint):
    return int(checkpoint.stem.split("=")[1])


LOADERS = {
    "varying": (lambda: sampled(3, 6, 2), [range(3), range(100, 106), range(200, 202)]),
    "stream": (lambda: Loader(Stream(3, 6, 2)), [range(3), range(100, 106), range(200, 202)]),
    "two streams": (
        lambda: [Loader(Stream(3)), Loader(Stream(3))],
        [range(3), range(100, 103), range(200, 203)],
    ),
    "stream and map": (
        lambda: [Loader(Stream(3)), sampled(3)],
        [range(3), range(100, 103), range(200, 203)],
    ),
}


@pytest.mark.parametrize("kind", LOADERS)
@pytest.mark.parametrize(
    "estimates, options",
    [
        (False, {"max_epochs": 3}),
        (False, {"max_epochs": 3, "val_check_interval": 2}),
        (False, {"max_epochs": 3, "accumulate_grad_batches": 2}),
        (False, {"max_epochs": 3, "reload_dataloaders_every_n_epochs": 1}),
        (False, {"max_epochs": 3, "max_steps": 99}),
        (False, {"max_epochs": 3, "max_steps": 99, "limit_val_batches": 0}),
        (True, {"max_epochs": 3}),
        (True, {"max_epochs": 3, "max_steps": 99}),
    ],
)
def test_from_every_checkpoint(tmp_path, kind, estimates, options):
    build, epochs = LOADERS[kind]
    whole = fit(Module(build, estimates), tmp_path, **options)
    assert [(row[0], set(row[3])) for row in whole.batches] == [
        (epoch, {sample}) for epoch, samples in enumerate(epochs) for sample in samples
    ]
    for checkpoint in tmp_path.iterdir():
        if (step := step_of(checkpoint)) == whole.global_step:
            continue
        rest = fit(Module(build, estimates), None, checkpoint, **options)
        assert rest.batches == [row for row in whole.batches if row[1] >= step], checkpoint.name
        later = [[at for at in run.validations if at > step] for run in (rest, whole)]
        assert later[0] == later[1], checkpoint.name


def test_twice_in_a_row(tmp_path):
    whole = fit(Module(lambda: sampled(3)), tmp_path / "first", max_epochs=2)
    fit(Module(whole.build), tmp_path / "second", tmp_path / "first/step=3.ckpt", max_epochs=2)
    rest = fit(Module(whole.build), None, tmp_path / "second/step=4.ckpt", max_epochs=2)
    assert rest.batches == whole.batches[4:]


def test_a_cycled_loader_repeats_no_epoch(tmp_path):
    whole = fit(Module(lambda: [sampled(4), sampled(2)]), tmp_path, max_epochs=2)
    assert [row[3][1] for row in whole.batches] == [0, 1, 100, 101, 200, 201, 300, 301]
    for step in range(1, 8):
        for checkpoint in tmp_path.glob(f"*={step}.ckpt"):
            rest = fit(Module(whole.build), None, checkpoint, max_epochs=2)
            assert rest.batches == whole.batches[step:], checkpoint.name


@pytest.mark.parametrize("options", [{"sampler": Numbered(3, 6, 2)}, {"dataset": Stream(3, 6, 2)}])
def test_the_steps_of_the_draws_go_on(tmp_path, options):
    class Steps(Module):
        def training_step(self, batch, batch_idx):
            assert batch["step"] == self.global_step
            return self.weight.sum()

    def build():
        spec = Spec({"step": lambda rng, step: step})
        return Loader(**{"dataset": range(999)} | options, spec=spec, collate_fn=lambda _: {})

    fit(Steps(build), tmp_path, max_epochs=3)
    for checkpoint in tmp_path.glob("end=*"):
        assert fit(Steps(build), None, checkpoint, max_epochs=4).global_step == 14


@pytest.mark.parametrize("kind", ["varying", "stream"])
@pytest.mark.parametrize("is_saved_after_fit", [False, True])
def test_jobs_that_stop_in_mid_epoch_add_up_to_one(tmp_path, kind, is_saved_after_fit):
    build, checkpoint, batches = LOADERS[kind][0], None, []
    for steps in (2, 3, 5, 7, 11):
        module = fit(Module(build), tmp_path, checkpoint, max_steps=steps)
        checkpoint, batches = tmp_path / f"end={steps}.ckpt", batches + module.batches
        if is_saved_after_fit:
            module.trainer.save_checkpoint(checkpoint)
    assert batches == fit(Module(build), None, max_steps=11).batches


def test_a_stream_that_is_rebuilt_repeats_no_step():
    def build():
        spec = Spec({"step": lambda rng, step: torch.tensor([step])})
        return Loader(
            Stream(3), spec=spec, collate_fn=lambda _: ddpsync.current_properties()["step"]
        )

    rows = fit(Module(build), None, max_epochs=3, reload_dataloaders_every_n_epochs=1).batches
    assert len({row[3][0] for row in rows}) == 9


def test_a_dataset_that_grows_with_each_reload(tmp_path):
    def run(*arguments):
        module = Module(lambda: Loader(range(module.current_epoch, 2 * module.current_epoch + 2)))
        return fit(module, *arguments, max_steps=9, reload_dataloaders_every_n_epochs=1)

    whole = run(tmp_path)
    for checkpoint in tmp_path.glob("*=[1-8].ckpt"):
        rest = run(None, checkpoint)
        assert rest.batches == whole.batches[step_of(checkpoint) :], checkpoint.name


@pytest.mark.parametrize("kind", ["varying", "stream"])
@pytest.mark.parametrize("hook", ["on_train_start", "on_train_epoch_start", "on_validation_start"])
def test_a_look_at_one_batch_changes_nothing(tmp_path, kind, hook):
    def peek(self):
        next(iter(self.trainer.train_dataloader))

    peeking, build = type("Peeking", (Module,), {hook: peek}), LOADERS[kind][0]
    options = {"max_epochs": 2, "val_check_interval": 2}
    whole = fit(Module(build), None, **options).batches
    assert fit(peeking(build), tmp_path, **options).batches == whole
    for checkpoint in tmp_path.glob("*=[1-5].ckpt"):
        rest = fit(peeking(build), None, checkpoint, **options)
        assert rest.batches == whole[step_of(checkpoint) :], checkpoint.name


@pytest.mark.parametrize("kind", ["varying", "stream"])
def test_a_checkpoint_after_an_error_repeats_the_failed_batch(tmp_path, kind):
    class Failing(Module):
        def training_step(self, batch, batch_idx):
            assert self.global_step != 5
            return super().training_step(batch, batch_idx)

    build, saving = LOADERS[kind][0], lightning.callbacks.OnExceptionCheckpoint(tmp_path)
    with pytest.raises(AssertionError):
        lightning.Trainer(
            accelerator="cpu", logger=False, callbacks=saving, default_root_dir=tmp_path
        ).fit(Failing(build))
    rest = fit(Module(build), None, saving.ckpt_path, max_epochs=3)
    assert rest.batches == fit(Module(build), None, max_epochs=3).batches[5:]


@pytest.mark.parametrize("rebuild", [0, 1])
def test_a_run_that_was_stopped_in_its_last_epoch_finishes_it(tmp_path, rebuild):
    options = {"max_epochs": 2, "reload_dataloaders_every_n_epochs": rebuild}
    stopped = fit(Module(lambda: sampled(3)), None, max_steps=4, **options)
    stopped.trainer.save_checkpoint(tmp_path / "last.ckpt")
    rest = fit(Module(stopped.build), None, tmp_path / "last.ckpt", **options)
    assert [row[3] for row in rest.batches] == [[101], [102]]


def test_a_sampler_whose_length_is_an_underestimate_runs_whole():
    class Estimating(Numbered):
        def __len__(self):
            return 1

    module = fit(Module(lambda: Loader(range(999), sampler=Estimating(3))), None, max_epochs=2)
    assert len(module.batches) == 6 and module.validations == [3, 6]


def test_an_endless_wrapper():
    class Endless:
        def __init__(self):
            self.loader = sampled(2)
            self.sampler = self.loader.sampler

        def __iter__(self):
            while True:
                yield from self.loader

    rows = fit(Module(Endless), None, max_steps=5).batches
    assert [row[3] for row in rows] == [[0], [1], [100], [101], [200]]


def test_a_share_of_a_short_epoch_is_one_batch():
    module = fit(Module(lambda: sampled(4, 7, 2)), None, max_epochs=3, limit_train_batches=0.3)
    assert [row[3] for row in module.batches] == [[0], [100], [101], [200]]


@pytest.mark.ranks(2, backends=["gloo"])
@pytest.mark.parametrize("before, after", [(1, 2), (2, 1)])
@pytest.mark.parametrize("options", [{}, {"val_check_interval": 2}])
def test_on_another_number_of_ranks(process, tmp_path, before, after, options):
    groups = {1: torch.distributed.new_subgroups(1)[0], 2: None}

    def run(size, folder, checkpoint=None):
        module = Module(lambda: Loader(range(200), sampler=Numbered(8), group=groups[size]))
        fit(module, folder, checkpoint, max_epochs=2, devices=2, strategy="ddp", **options)
        return joined(everyone(module.batches)[:size])

    whole = run(before, tmp_path)
    for checkpoint in sorted(tmp_path.glob("*=[246].ckpt")):
        rest = sorted((row[0], row[3]) for row in run(after, None, checkpoint))
        expected = sorted((row[0], row[3]) for row in whole if row[1] >= step_of(checkpoint))
        assert rest == expected, checkpoint.name
