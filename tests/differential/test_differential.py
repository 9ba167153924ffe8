"""A program that is right under `DataLoader` is right under `Loader`, or is told the fix.

The two never give the same order, so a test compares virtues: whichever one a run has under
`DataLoader`, it must have under `Loader`. DDPSYNC_EXAMPLES sets the number of programs. To look
into a failure, paste the program that it prints into `REGRESSIONS`.
"""

import functools
import itertools
import os

import pytest
import torch.distributed as dist

import ddpsync
from tests.differential.programs import EPOCHS, Program, Run, WithLoader, WithTorch, generate

PROGRAMS_FOR_EACH_SIZE = int(os.environ.get("DDPSYNC_EXAMPLES", 144)) // 3
SEED, OTHER_SEED = 1000, 2000
REGRESSIONS: list[Program] = []


def ranks():
    return range(dist.get_world_size())


def windows(run):
    """The stretches in which a loader should give each sample once."""
    epochs = [{}] if run.program.steps_per_epoch else [{"epoch": each} for each in range(EPOCHS)]
    return [{"loader": loader} | where for loader in range(run.program.loaders) for where in epochs]


def largest_batch(run):
    return max(len(step.samples) for step in run.all_steps)


def are_disjoint(draws):
    return all(set(one).isdisjoint(other) for one, other in itertools.combinations(draws, 2))


def are_unrelated(orders):
    """Orders of a few batches may be equal by chance."""
    orders = [[[sample.index for sample in step.samples] for step in each] for each in orders]
    return all(len(one) < 5 or one != other for one, other in itertools.combinations(orders, 2))


# Virtues. `other` is the same program under another seed.


def epochs_differ_in_order(run, other):
    orders = (run.steps(epoch=epoch, loader=0) for epoch in range(EPOCHS))
    return run.program.steps_per_epoch or are_unrelated(orders)


def loaders_differ_in_order(run, other):
    return are_unrelated(run.steps(loader=loader) for loader in range(run.program.loaders))


def seeds_differ_in_order(run, other):
    return are_unrelated([run.steps(), other.steps()])


def no_rank_draws_the_same_noise_twice(run, other):
    """Not in another epoch, worker or loader."""
    return all(len(set(draws)) == len(draws) for draws in (run.noise(rank=r) for r in ranks()))


def ranks_differ_in_noise(run, other):
    return are_disjoint(run.noise(rank=rank) for rank in ranks())


def seeds_differ_in_noise(run, other):
    return are_disjoint([run.noise(), other.noise()])


def the_dataset_is_in_the_loops_epoch(run, other):
    return all(each.epoch in (-1, step.epoch) for step in run.all_steps for each in step.samples)


VIRTUES = [
    epochs_differ_in_order,
    loaders_differ_in_order,
    seeds_differ_in_order,
    no_rank_draws_the_same_noise_twice,
    ranks_differ_in_noise,
    seeds_differ_in_noise,
    the_dataset_is_in_the_loops_epoch,
]


# Amounts


def compare_step_counts(theirs, ours):
    """Where ranks differ under `DataLoader`, DDP would hang. `Loader` evens them out."""
    even_out = min if ours.program.drop_last else max
    for epoch in range(EPOCHS):
        expected, found = (
            [len(run.steps(epoch=epoch, rank=rank, loader=0)) for rank in ranks()]
            for run in (theirs, ours)
        )
        assert found == [even_out(expected)] * len(found), f"steps in epoch {epoch}"


def compare_coverage(theirs, ours):
    """`Loader` gives as many different samples, and where the sampler decides, as many in all."""
    program, traits = ours.program, ours.program.traits
    is_cut_short = program.breaks_after or program.steps_per_epoch
    for where in windows(ours):
        expected, found = theirs.indices(**where), ours.indices(**where)
        # Chance decides which samples share a batch that fails.
        failed = sum(not step.samples for step in ours.steps(**where) + theirs.steps(**where))
        slack = failed * largest_batch(ours)
        if not (traits.is_stream or traits.has_batches or program.steps_per_epoch):
            assert abs(len(found) - len(expected)) <= slack, f"samples in {where}"
        if traits.has_replacement or (program.breaks_after and program.steps_per_epoch):
            continue
        if traits.has_batches and is_cut_short:  # and also how large the batches were
            slack += max(len(expected) - len(found), 0)
        if traits.is_stream and program.drop_last:  # it ends with the first rank
            slack += max(len(expected) - len(found), 0)
        assert len(set(found)) >= len(set(expected)) - slack, f"different samples in {where}"


def compare_resumed(whole, resumed):
    program, (epoch, done, _) = whole.program, whole.checkpoint
    # Later epochs are out of a state's reach if it lacks something, or its loader is thrown away.
    draws_anew = program.rebuilds and (program.seeding != "seed=" or program.traits.is_stream)
    is_partial = program.traits.has_hidden_state or draws_anew
    end = (epoch + bool(done), 0) if is_partial else (EPOCHS, 0)
    expected, found = (
        [step for step in run.all_steps if (epoch, done) <= (step.epoch, step.number) < end]
        for run in (whole, resumed)
    )
    for one, other in itertools.zip_longest(expected, found):
        assert one == other, f"resumed at epoch {epoch}, step {done}:\n{other}\nin place of\n{one}"


def accepted(program):
    """The run under `Loader`, after following its advice if the source may need any."""
    try:
        return WithLoader, Run(program, WithLoader, SEED)
    except ddpsync.DdpsyncError as error:
        fix = program.traits.fix
        if not fix or any(f"{name}={value}" not in str(error) for name, value in fix.items()):
            raise
    library = functools.partial(WithLoader, **fix)
    return library, Run(program, library, SEED)


def compare(program):
    theirs, their_other = (Run(program, WithTorch, seed) for seed in (SEED, OTHER_SEED))
    library, ours = accepted(program)
    our_other = Run(program, library, OTHER_SEED)

    compare_step_counts(theirs, ours)
    compare_coverage(theirs, ours)
    for virtue in VIRTUES:
        assert virtue(ours, our_other) or not virtue(theirs, their_other), f"not {virtue.__name__}"
    assert Run(program, library, SEED).all_steps == ours.all_steps, "a second run differs"
    compare_resumed(ours, Run(program, library, SEED, ours.checkpoint))


def check(program):
    try:
        compare(program)
    except Exception as error:
        raise AssertionError(f"on {len(ranks())} rank(s), {program}: {error!r}") from error


@pytest.mark.ranks(1, 2, 3, backends=["gloo"])
@pytest.mark.parametrize("number", range(PROGRAMS_FOR_EACH_SIZE))
def test_a_generated_program(process, number):
    check(generate(number, len(ranks())))


@pytest.mark.ranks(1, 2, 3, backends=["gloo"])
def test_programs_that_once_failed(process):
    for program in REGRESSIONS:
        check(program)
