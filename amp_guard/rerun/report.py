"""Says how this run differs from the one that wrote the dump, and how its step came out."""

import torch

from amp_guard.evidence import dump_step as parts
from amp_guard.evidence.dump import Dump
from amp_guard.rerun.source import runs_all_ranks
from amp_guard.vocabulary.credentials import hide_credentials
from amp_guard.vocabulary.notices import logger
from amp_guard.vocabulary.numbers import figure


class Report:
    """Owns the doubts: those differences under which a finite step does not show a mend."""

    def __init__(self, dump: Dump) -> None:
        self._dump, self._said = dump, set[str]()
        self._doubts: dict[str, None] = {}
        self._subject = f"step {dump.incident.step:,} of {hide_credentials(str(dump.path))}"

    def differ(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            logger.warning("amp_guard: %s", text)

    def doubt(self, text: str) -> None:
        self._doubts[text] = None
        self.differ(text)

    def begin(self) -> None:
        dump, saved, incident = self._dump, self._dump.stored_step.saved, self._dump.incident
        self.differ(f"running {self._subject} again. Its fault was: {incident.headline}")
        source = "your Dataset" if saved.has_loaded_batches else "how the loop cuts its batches"
        self.differ(f"the step gets the dump's batches, so a fix in {source} cannot show here")
        lacking = [parts.FROZEN, parts.BUFFERS, parts.OPTIMIZER]
        for part in [parts.WEIGHTS, parts.BUFFERS] if parts.WEIGHTS in saved.omitted else lacking:
            if reason := saved.omitted.get(part):
                # Frozen weights are as the script loads them, and no gradient needs Adam's state.
                say = self.differ if part in (parts.FROZEN, parts.OPTIMIZER) else self.doubt
                instead = f"the script's own {'is' if part == parts.OPTIMIZER else 'are'} used"
                say(f"the dump holds no {part} from before the step, so {instead}: {reason}")
        for gap in saved.gaps:
            self.doubt(gap)
        if incident.harm in ("spike", "alert"):
            self.doubt("the step was finite in the run that failed too: compare the loss")
        if saved.compiled:
            say = self.doubt if incident.op is None else self.differ
            say("the step was compiled, and runs eagerly here, with other rounding and dropout")
        if dump.writer.world_size > 1 and not runs_all_ranks(dump):
            rank, size = dump.writer.rank, dump.writer.world_size
            self.differ(f"these are the batches of rank {rank} of {size}, without the others'")
            if incident.rank != rank:
                self.doubt(f"the fault was born on rank {incident.rank}: use that rank's dump")
        if dump.environment.get("torch", torch.__version__) != torch.__version__:
            self.differ(f"torch is {torch.__version__} here, and was {dump.environment['torch']}")

    def compare_device(self, device: torch.device) -> None:
        there = self._dump.environment["device"]
        if not there.startswith(device.type):
            self.doubt(
                f"the step runs on {device.type} here, and ran on {there}: random numbers such as "
                "dropout's differ, and so do rounding and the ops that autocast keeps in float32"
            )

    def finite(self, loss: float | None) -> None:
        value = "" if loss is None else f", with a loss of {figure(loss)}"
        if reasons := "; ".join(self._doubts):
            self.end(f"was finite here{value}. That does not show that it is mended, as {reasons}")
        else:
            self.end(f"is now finite{value}")

    def overflowed(self, scale: float | None) -> None:
        at = "" if scale is None else f" at a loss scale of {figure(scale)}"
        self.end(f"did no harm, but its gradients overflowed{at}, and the scaler skipped it")

    def end(self, outcome: str) -> None:
        logger.warning("amp_guard: %s %s. The run stops here.", self._subject, outcome)
