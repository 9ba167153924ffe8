"""Removes each wait, guard and stream record of the GPU path in turn, and expects a test to fail.

Run it with a Python that suits the emulator: `python -m tests.mutations [name ...]`. It works on a
copy of the checkout. All changes to C++ are compiled at once, and a variable chooses among them.
"""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parent.parent
SWITCH = """
#include <cstdlib>
#include <cstring>
#define REMOVED(name) (!std::strcmp(std::getenv("MUTATION"), name))
"""


class Mutation(NamedTuple):
    """In `new`, REMOVED is true while this mutation is chosen. By default it skips `old`."""

    name: str
    path: str
    old: str
    test: str
    new: str = ""

    def apply(self, tree):
        path = tree / self.path
        text = path.read_text()
        assert text.count(self.old) == 1, f"{self.name}: {self.path} no longer has {self.old!r}"
        if path.suffix == ".py":
            switch = f'(__import__("os").environ["MUTATION"] == "{self.name}")'
            new = self.new or f"REMOVED or {self.old}"
        else:
            switch, text = f'REMOVED("{self.name}")', SWITCH + text.removeprefix(SWITCH)
            new = self.new or f"if (!REMOVED) {self.old}"
        path.write_text(text.replace(self.old, new.replace("REMOVED", switch)))


def condition(name, path, old, test, value):
    """Replaces an expression by `value`."""
    new = f"({value} if REMOVED else {old})" if ".py" in path else f"(REMOVED ? {value} : {old})"
    return Mutation(name, path, old, test, new)


def device_guard(name, path, variable, device, test):
    old = f"const c10::DeviceGuard {variable}({device});"
    new = f"c10::OptionalDeviceGuard {variable}; if (!REMOVED) {variable}.reset_device({device});"
    return Mutation(name, path, old, test, new)


UPLOAD, CHANNEL, ARENA = "csrc/core/upload.cpp", "csrc/core/channel.cpp", "csrc/data/arena.cpp"
UPLOADER = "ddpsync/data/upload.py"
NO_CONTEXT = "makes_no_context_on_another"
FORKED = "forked_child_may_drop_a_loader"
OVERWRITTEN = "source_may_be_overwritten_at_once"

# fmt: off
MUTATIONS = [
    Mutation("stream-waits-for-copy", UPLOAD, "copied_->block(gpu::current_stream(device_));",
             "large_pinned_leaves_of_any_strides"),
    Mutation("record-buffer", UPLOAD, "gpu::record_use(buffer, gpu::current_stream(device_));",
             "upload_is_ready_on_the_current_stream"),
    Mutation("host-waits-for-copy", UPLOAD, "copied_->synchronize();", OVERWRITTEN),
    Mutation("dropped-upload-waits", UPLOAD, "if (!copied_) return;",
             "may_be_dropped_while_it_is_pending", "if (REMOVED || !copied_) return;"),
    Mutation("upload-on-side-stream", UPLOAD, "on_stream(overlaps ?", "no_wait_for_queued_kernels",
             "on_stream(overlaps && !REMOVED ?"),
    condition("backlog-is-bounded", UPLOAD, "backlog.has_room_for(arrangement.bytes)",
              OVERWRITTEN, "true"),
    Mutation("late-upload-is-staged", UPLOAD, "if (!overlaps) arrangement =", OVERWRITTEN),
    device_guard("guard-in-dropped-upload", UPLOAD, "guard", "device_", NO_CONTEXT),
    device_guard("guard-in-unpack", UPLOAD, "on_device", "device_", NO_CONTEXT),
    device_guard("guard-in-pack", "csrc/core/pack.cpp", "guard", "to", "gpu_that_is_not_current"),
    Mutation("child-maps-slabs-anew", ARENA, " && !mapping->is_inherited()",
             "pinned_once_at_the_first_batch", " && (REMOVED || !mapping->is_inherited())"),
    Mutation("pinned-slab-stays-mapped", ARENA, "!is_pinned)", FORKED, "(REMOVED || !is_pinned))"),
    Mutation("message-on-side-stream", CHANNEL, "if (device.is_cuda() && !follows_caller)",
             "host_values_do_not_wait"),
    condition("message-follows-caller", CHANNEL, "!follows_caller", "sent_after_the_kernels",
              "true"),
    Mutation("wait-for-collective", CHANNEL, "work->wait();", "collectives_of_the_other_layers"),
    Mutation("wait-for-nccl", CHANNEL, "while (!work->isCompleted())", "misses_a_call and timeout"),
    Mutation("nccl-error", CHANNEL, "if (work->exception()) std", "misses_a_call and peer"),
    Mutation("watchdog-verdict", CHANNEL, "if (verdict->completed()", "misses_a_call and timeout"),
    Mutation("blank-buffer", CHANNEL, "  if (!device_.is_cpu()) return at::zeros(",
             "misses_a_call and hand",
             "if (REMOVED) return at::empty({bytes}, at::TensorOptions(at::kByte).device(device_));"
             "if (!device_.is_cpu()) return at::zeros("),
    Mutation("broadcast-header", CHANNEL, "require_arrival(message.view().has_header_of(number_));",
             "prove_that_it_arrived"),
    Mutation("broadcast-checksum", CHANNEL, "require_arrival(message.view().sum() == 0);",
             "prove_that_it_arrived"),
    Mutation("gather-header", CHANNEL, "require_arrival(all[rank].has_header_of(number_));",
             "prove_that_it_arrived"),
    Mutation("gather-checksum", CHANNEL, "require_arrival(all[rank].sum() == 0);",
             "prove_that_it_arrived"),
    Mutation("lead-is-bounded", UPLOADER, "self._handed_over.popleft().synchronize()",
             "host_that_runs_ahead", "self._handed_over.popleft().query() if REMOVED else "
             "self._handed_over.popleft().synchronize()"),
    Mutation("guard-around-pin", UPLOADER, "torch.cuda.device(device):  #", NO_CONTEXT,
             "torch.cuda.device(-1 if REMOVED else device):  #"),
    # The guard around unpinning is left out: from CUDA 12, the wait before it selects the GPU too.
    Mutation("wait-before-unpin", UPLOADER, "_C.wait_for_uploads(device)",
             "may_be_collected_while_it_is_pending"),
    condition("child-leaves-pins", UPLOADER, "owner == os.getpid()", FORKED, "True"),
    Mutation("clear-failed-pin", UPLOADER, 'torch.ones(1, device="cuda")', "where_pinning_fails"),
    Mutation("clock-waits", "ddpsync/diagnosis/clocks.py", "stamp.synchronize()",
             "stamp_on_the_gpu"),
]
# fmt: on


def passes(tree, mutation, tests):
    command = [tree / "tests/emulated_gpu/emulate", sys.executable, "-m", "pytest", "-xq", "tests"]
    environment = os.environ | {"PYTHON": sys.executable, "MUTATION": mutation}
    is_mutated = mutation != "none"
    with subprocess.Popen(
        [*command, "-k", tests],
        cwd=tree,
        env=environment | {"EMULATE_CACHE": str(tree / "build")},
        stdout=subprocess.DEVNULL if is_mutated else None,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    ) as process:
        try:
            return process.wait(60 if is_mutated else None) == 0
        except subprocess.TimeoutExpired:  # a test that hangs has noticed too
            os.killpg(process.pid, signal.SIGKILL)
            return False


def main(names):
    chosen = [each for each in MUTATIONS if each.name in names or not names]
    with tempfile.TemporaryDirectory() as folder:
        tree = Path(folder, "ddpsync")
        shutil.copytree(ROOT, tree, ignore=shutil.ignore_patterns(".*", "build", "*.so"))
        for mutation in MUTATIONS:
            mutation.apply(tree)
        if not passes(tree, "none", " or ".join(f"({each.test})" for each in chosen)):
            return "The tests fail with nothing removed."
        missed = []
        for each in chosen:
            missed += [each.name] * passes(tree, each.name, each.test)
            print(
                f"{each.name}: {'MISSED' if each.name in missed else 'caught'} by {each.test}",
                flush=True,
            )
    return f"No test noticed: {', '.join(missed)}" if missed else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
