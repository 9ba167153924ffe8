"""A `Program` describes a training script, and `run` plays it under `DataLoader` or `Loader`."""

import dataclasses
import functools
import io
import itertools
import random
import traceback
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch.utils import data

import ddpsync
from tests.differential.sources import DAMAGED, SOURCES
from tests.helpers import everyone, seed_everything

EPOCHS = 3


@dataclasses.dataclass(frozen=True)
class Program:
    source: str
    length: int = 24
    batch_size: int | None = 2
    drop_last: bool = False
    steps_per_epoch: int | None = None
    workers: int = 0
    persistent: bool = False
    seeding: str = "alike"  # or "by rank", "seed=", "generator=", "worker_init_fn"
    set_epoch: str | None = None  # on the "loader", or "directly" on the dataset and samplers
    asks_len: bool = False
    peeks: str | None = None  # at the "start" of the script, before each "epoch", or "inside" it
    breaks_after: int | None = None
    catches_errors: bool = False
    rebuilds: bool = False  # its loaders in each epoch
    loaders: int = 1  # that it zips
    checkpoint: tuple[int, int] = (1, 2)  # the epoch and its steps done, or all if it has fewer

    @property
    def traits(self):
        return SOURCES[self.source]

    @property
    def leaves_epochs_open(self):
        """`zip` stops before its second stream has shown its end."""
        return self.breaks_after or (self.loaders > 1 and self.traits.is_stream)

    def is_sensible(self):
        """Whether it is right under `DataLoader`, and the design promises to support it."""
        has_seed = self.seeding == "seed="
        return (
            self.traits.suits(self)
            and (self.workers or not (self.persistent or self.seeding == "worker_init_fn"))
            and (self.batch_size or not self.drop_last)
            and not (self.traits.has_batches and self.drop_last)
            and not (self.rebuilds and not self.set_epoch)
            and not (self.rebuilds and self.steps_per_epoch and not has_seed)
            and not (self.loaders > 1 and self.catches_errors)
            # By design, `len` then orders the epoch as seed=0 does.
            and not (self.asks_len and self.source == "sampler without __len__" and not has_seed)
        )

    def __repr__(self):
        fields = [(each, getattr(self, each.name)) for each in dataclasses.fields(self)]
        unusual = (f"{each.name}={value!r}" for each, value in fields if value != each.default)
        return f"Program({', '.join(unusual)})"


def generate(number, ranks):
    rng = random.Random(f"{number} of {ranks}")

    def sometimes(*values, chance=0.3, otherwise=None):
        return rng.choice(values) if rng.random() < chance else otherwise

    while True:
        program = Program(
            source=list(SOURCES)[number % len(SOURCES)],
            length=rng.randint(24, 40),
            batch_size=rng.choice([None, 1, 2, 3, 4]),
            drop_last=rng.random() < 0.25,
            steps_per_epoch=sometimes(2, 5, 9),
            workers=sometimes(1, 2, chance=0.1, otherwise=0),  # they take nearly all the time
            persistent=rng.random() < 0.5,
            seeding=rng.choice(["alike", "by rank", "seed=", "generator=", "worker_init_fn"]),
            set_epoch=sometimes("loader", "directly", chance=0.6),
            asks_len=rng.random() < 0.4,
            peeks=sometimes("start", "epoch", "inside"),
            breaks_after=sometimes(2, 4, chance=0.15),
            catches_errors=rng.random() < 0.2,
            rebuilds=rng.random() < 0.25,
            loaders=sometimes(2, chance=0.2, otherwise=1),
            checkpoint=(rng.randrange(EPOCHS - 1), rng.choice([1, 2, 3, 5, 99])),
        )
        if program.is_sensible():
            return program


# The two ways to load


def seed_worker(_):
    np.random.seed(torch.initial_seed() % 2**32)


def collate_or_fail(samples):
    """A stream that raises is over, so its errors come from here."""
    batch = data.default_collate(samples if isinstance(samples, list) else [samples])
    if DAMAGED in batch["index"]:
        raise OSError("a damaged sample")
    return batch


def common_arguments(program, seed):
    arguments = program.traits.make(program, seed)
    arguments |= {"num_workers": program.workers, "persistent_workers": program.persistent}
    if not program.traits.has_batches:
        arguments |= {"batch_size": program.batch_size, "drop_last": program.drop_last}
    if program.seeding == "generator=":
        arguments["generator"] = torch.Generator().manual_seed(seed + dist.get_rank())
    if program.seeding == "worker_init_fn":
        arguments["worker_init_fn"] = seed_worker
    if program.catches_errors and program.traits.is_stream:
        arguments["collate_fn"] = collate_or_fail
    return arguments


def tell_epoch(arguments, epoch):
    targets = [arguments.get(name) for name in ("dataset", "sampler", "batch_sampler")]
    for target in targets:
        if hasattr(target, "set_epoch"):
            target.set_epoch(epoch)
        if hasattr(target, "sampler"):
            targets.append(target.sampler)


class ShardedByHand:
    """Runs a sampler under one seed on all ranks, and shares it out as DistributedSampler does."""

    def __init__(self, sampler, seed, drop_last):
        self.sampler, self.seed, self.drop_last, self.epoch = sampler, seed, drop_last, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        states = random.getstate(), np.random.get_state()
        with torch.random.fork_rng([]):
            seed_everything(self.seed + self.epoch)
            items = list(itertools.islice(self.sampler, 1000))  # no program gets further
        random.setstate(states[0])
        np.random.set_state(states[1])
        shares = data.DistributedSampler(items, shuffle=False, drop_last=self.drop_last)
        return (items[position] for position in shares)


def one_round(loader, arguments, number):
    tell_epoch(arguments, number)
    return surviving(loader)


class WithTorch:
    """What a careful user of `DataLoader` writes."""

    def __init__(self, program, seed):
        self.program, self.arguments = program, common_arguments(program, seed)
        arguments, role = (
            self.arguments,
            "batch_sampler" if program.traits.has_batches else "sampler",
        )
        if not program.traits.is_sharded and role in arguments:
            arguments[role] = ShardedByHand(arguments[role], seed, program.drop_last)
        elif not program.traits.is_sharded:
            arguments[role] = data.DistributedSampler(
                arguments["dataset"],
                shuffle=arguments.pop("shuffle"),
                seed=seed,
                drop_last=program.drop_last,
            )
        self.loader = data.DataLoader(**arguments)
        # No cycle through `self`: torch waits 5 s for each worker that the collector finds.
        self.round = functools.partial(one_round, self.loader, arguments)
        self.rounds = itertools.chain.from_iterable(map(self.round, itertools.count()))

    def epoch(self, number):
        steps = self.program.steps_per_epoch
        return itertools.islice(self.rounds, steps) if steps else self.round(number)

    def peek(self):
        if not self.program.persistent:  # or it would reset the pass under way
            next(surviving(self.loader))


class WithLoader:
    def __init__(self, program, seed, **fix):
        self.program, self.arguments = program, common_arguments(program, seed)
        if program.seeding == "seed=":
            self.arguments["seed"] = seed
        self.loader = ddpsync.Loader(
            **self.arguments, steps_per_epoch=program.steps_per_epoch, **fix
        )

    def epoch(self, number):
        program = self.program
        if program.set_epoch == "directly":
            tell_epoch(self.arguments, number)
        if program.set_epoch == "loader" or program.rebuilds:
            self.loader.set_epoch(number)
        if program.asks_len and (program.steps_per_epoch or not program.traits.is_stream):
            return checked_length(len(self.loader), surviving(self.loader))
        return surviving(self.loader)

    def peek(self):
        next(surviving(self.loader))


class Sample(NamedTuple):
    index: int
    epoch: int  # that its dataset was in, or -1
    noise: tuple[float, float, float]


def surviving(loader):
    """Each batch as a list of samples, which is empty if the batch raised."""
    batches = iter(loader)
    while True:
        try:
            batch = next(batches)
        except StopIteration:
            return
        except OSError as error:
            traceback.clear_frames(error.__traceback__)  # torch leaves the workers in a cycle there
            yield []
        else:
            indices, epochs = (torch.as_tensor(batch[key]).view(-1) for key in ("index", "epoch"))
            noise = map(tuple, batch["noise"].view(-1, 3).tolist())
            yield list(map(Sample, indices.tolist(), epochs.tolist(), noise))


def checked_length(length, batches):
    """A resumed epoch has fewer batches left, but none has more than `len` said."""
    for count, batch in enumerate(batches, 1):
        assert count <= length, f"len(loader) was {length}"
        yield batch


# The interpreter


class Step(NamedTuple):
    rank: int
    loader: int
    epoch: int
    number: int
    samples: list[Sample]

    def __repr__(self):
        indices, noise = [each.index for each in self.samples], [s.noise[0] for s in self.samples]
        return f"rank {self.rank}, epoch {self.epoch}, step {self.number}: {indices} {noise[:1]}"


class Checkpoint(NamedTuple):
    epoch: int
    done: int
    states: bytes


class Script:
    """One process's run of a program, from its beginning or from a checkpoint."""

    def __init__(self, program, library, seed, resumes=None):
        self.program, self.library, self.seed, self.resumes = program, library, seed, resumes
        self.steps, self.checkpoint = [], None

    def play(self):
        program, resumes = self.program, self.resumes
        # A resumed job has the same configuration, but its generators are in another state.
        seed = self.seed + (500 if resumes else 0)
        seed_everything(seed + (0 if program.seeding == "alike" else dist.get_rank()))
        self.build()
        first, done = resumes[:2] if resumes else (0, 0)
        if resumes:
            states = torch.load(io.BytesIO(resumes.states), weights_only=True)
            for feed, state in zip(self.feeds, states, strict=True):
                feed.loader.load_state_dict(state)
        self.peek_if("start")
        # Under DataLoader, steps_per_epoch takes one iterator that is never rebuilt.
        rebuilds = program.rebuilds and not (self.library is WithTorch and program.steps_per_epoch)
        for epoch in range(first, EPOCHS):
            if rebuilds and epoch > first:
                self.build()
            self.train(epoch, done if epoch == first else 0)
        del self.feeds  # and with them the workers

    def build(self):
        seeds = (self.seed + 100 * number for number in range(self.program.loaders))
        self.feeds = [self.library(self.program, seed) for seed in seeds]

    def peek_if(self, moment):
        if self.program.peeks == moment:
            self.feeds[0].peek()

    def train(self, epoch, done):
        program = self.program
        if self.resumes and program.leaves_epochs_open:  # a state cannot tell that from a crash
            for feed in self.feeds:
                feed.loader.set_epoch(epoch)
        self.peek_if("epoch")
        for batches in zip(*(feed.epoch(epoch) for feed in self.feeds), strict=False):
            for loader, samples in enumerate(batches):
                self.steps.append(Step(dist.get_rank(), loader, epoch, done, samples))
            done += 1
            if done == 2:
                self.peek_if("inside")
            if done == program.breaks_after:
                break
            if (epoch, done) == program.checkpoint:
                self.save(epoch, done)
        if epoch == program.checkpoint[0] and not self.can_resume_inside(done):
            self.save(epoch + 1, 0)

    def can_resume_inside(self, steps):
        if self.checkpoint is None:
            return False
        left = steps - self.checkpoint.done
        if self.program.peeks in ("start", "epoch"):
            return left > 1  # a look at an epoch's last batch is no peek
        return left > 0 or self.program.set_epoch == "loader"  # or the next epoch would begin

    def save(self, epoch, done):
        if self.library is not WithTorch:
            file = io.BytesIO()
            torch.save([feed.loader.state_dict() for feed in self.feeds], file)
            self.checkpoint = Checkpoint(epoch, done, file.getvalue())


class Run:
    """The steps of all ranks."""

    def __init__(self, program, library, seed, resumes=None):
        script = Script(program, library, seed, resumes)
        script.play()
        steps, checkpoints = zip(*everyone((script.steps, script.checkpoint)), strict=True)
        self.program, self.checkpoint = program, checkpoints[0]  # all resume from one file
        self.all_steps = sorted(
            itertools.chain(*steps),
            key=lambda step: (step.epoch, step.number, step.rank, step.loader),
        )

    def steps(self, **where):
        return [
            step
            for step in self.all_steps
            if all(getattr(step, name) == value for name, value in where.items())
        ]

    def samples(self, **where):
        return [sample for step in self.steps(**where) for sample in step.samples]

    def indices(self, **where):
        return [sample.index for sample in self.samples(**where)]

    def noise(self, **where):
        return [draw for sample in self.samples(**where) for draw in sample.noise]
