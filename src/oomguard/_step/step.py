"""One step while it runs: it sees the model's calls, backward and the update, and answers an OOM in each."""

from __future__ import annotations

import functools
import gc
import traceback
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

import torch
from torch import nn

from oomguard._internals.autograd import Backward, intercept_backward, next_node_number
from oomguard._internals.dispatch import in_backward, insert_mode, mode_depth, remove_mode
from oomguard._internals.distributed import announce_collectives, has_fixed_schedule, is_ddp, is_distributed
from oomguard._internals.modules import Call, divert_calls, eagerly, is_compiled, own_buffers, uncompiled
from oomguard._job import Site
from oomguard._memory.errors import Oom, classify
from oomguard._memory.retry import Relieve, RetryOperators, retrying
from oomguard._optim import Adapter, protect_updates
from oomguard._patches import Undo, undo_all
from oomguard._planner import Planner, Stuck
from oomguard._records import LadderExhausted
from oomguard._report import Training
from oomguard._rungs import Situation
from oomguard._step import clock
from oomguard._step.batch import Batch
from oomguard._step.casts import dropping_casts
from oomguard._step.parking import Parking, graph_of, live_graphs
from oomguard._step.ranks import Ranks
from oomguard._step.recompute import carry_over, evict_recomputed
from oomguard._step.replicas import Replicas
from oomguard._step.rollback import Buffers, RandomState
from oomguard._step.signals import CollectiveAhead
from oomguard._step.structure import communicates
from oomguard._step.tree import tensors_of
from oomguard._tuner import WHOLE, Shape, Usage

if TYPE_CHECKING:
    from oomguard._step.attempts import Attempt

T = TypeVar("T")

_SHORT_TAIL = 64  # operators
_NO_SHAPE = Shape(0, 1)

running: list[Step] = []  # only the last is watching


class Step:
    """Code runs either in an attempt, which can be run again, or in place, where each operator is retried."""

    def __init__(self, planner: Planner, site: Site, compiled: bool = False) -> None:
        self.planner, self.job, self.site, self.compiled = planner, planner.job, site, compiled
        self.attempt: Attempt | None = None
        self.names: dict[int, str] = {}  # of the arguments, by id
        self.shrink: Callable[[float], Any] | None = None
        self.awaits_attempts = False
        self.may_hold_loop = False
        self.net = RetryOperators(self._relieve_operator)
        self.scale_is_untried = False
        self._net_is_up = self._net_lifted = self._own_backward = self._eager = False
        self._undos: list[Undo] = []
        self._depth = self._mode_depth = 0
        self._begin()

    def _begin(self) -> None:
        clock.steps_begun += 1
        self.shape, self.setting = _NO_SHAPE, WHOLE
        self.phase = "forward"
        self.failures = 0
        self._double_checking = False  # each operator gets a second try, so that only a real shortage ends an attempt
        self.replicas = Replicas()
        self.usage: Usage | None = None
        self.trained = self.differentiated = self.communicated = self.rescued = self.accumulated = False
        self.updated: list[weakref.ref[torch.optim.Optimizer]] = []
        self.outputs: deque[weakref.ref[torch.Tensor]] = deque(maxlen=256)  # from which graphs can be reached
        self.model_nodes: list[range] = []
        self._running_model: nn.Module | None = None
        self._first_root = 0
        self._model_can_run_again = False
        self._needs_net = self.site.in_place is not None
        self._base: int | None = None
        self._offloadable = self.net.operators = 0
        self._state_was_parked = False
        self.check_ranks()
        self.planner.start_step(self.site)
        if self.site.frees_training_memory:
            self._free_training_memory()

    def take_shape(self, shape: Shape) -> None:
        self.shape, self.setting = shape, self.planner.choose(self.site, shape)

    def finish(self) -> None:
        """After the step has run to its end."""
        site, job = self.site, self.job
        site.trains = bool(site.trains and site.visits) or self.trained or bool(self.updated)
        site.visits += 1
        if not self._needs_net and self.net.operators > _SHORT_TAIL:
            site.short_tail = False
        if not self.rescued and self.shape.rows:
            self.planner.succeeded(site, self.shape, self.setting, self.usage)
        self.publish_plan()
        # A validation pass between training steps is not one of them.
        job.steps += site.trains or not any(other.trains for other in job.sites.values())

    def publish_plan(self) -> None:
        site, report, largest = self.site, self.job.report, self.job.splitter.largest
        if self.planner.troubled:
            setting = self.setting if self.accumulated or largest else replace(self.setting, rows=None)
            report.plan = self.planner.plan(site, setting, largest)
            is_short = report.training is not None and self.shape.rows < report.training.batch
            if site.trains and not is_short and (report.plan.rungs or not site.tuners.by_size):
                report.training = Training(
                    report.plan,
                    self.shape.rows,
                    self.accumulated,
                    setting.scale,
                    site.failed or self.job.hint is not None,
                )

    # Watching

    @contextmanager
    def watching(self) -> Iterator[None]:
        self._depth += 1
        outermost = self._depth == 1
        try:
            if outermost:
                if running:
                    running[-1]._unwatch()
                running.append(self)
                self._watch()
            yield
        except Exception as error:
            if not isinstance(error, LadderExhausted):
                self.check_ranks(error)
            raise
        finally:
            self._depth -= 1
            if outermost:
                self._unwatch()
                running.remove(self)
                if running:
                    running[-1]._watch()
                self._return_training_memory()

    def _watch(self) -> None:
        hide = uncompiled if self.compiled else lambda function: function
        self._mode_depth = mode_depth()
        if self.compiled and self.planner.troubled:
            stance = ExitStack()
            stance.enter_context(eagerly())
            self._undos.append(stance.close)
        if not self.compiled or self.planner.troubled:
            self._undos.append(self.job.models.watch(self._call_root, self._meet))
        self._undos += [self.job.splitter.close, self.planner.checkpoint.unwrap, carry_over(self._plan_now)]
        self._undos.append(intercept_backward(hide(self._backward)))
        self._undos.append(protect_updates(hide(self.update), hide(self.protected)))
        if is_distributed():
            self._undos += announce_collectives(self._before_collective)
        self.sync_net()

    def watch_afresh(self) -> None:
        """Between attempts: there may be models to search for, or compiled code to run eagerly."""
        if self._undos and (self.compiled or self.job.models.searching):
            self._unwatch()
            self._watch()

    def _unwatch(self) -> None:
        undo_all(self._undos)
        self.sync_net()

    @property
    def can_run_again(self) -> bool:
        return self.attempt is not None and not self.attempt.committed

    def commit(self, needs_net: bool = True) -> None:
        """From here on the step is finished in place."""
        if self.attempt is not None:
            self.attempt.committed = True
        self._needs_net |= needs_net
        self.sync_net()

    def sync_net(self) -> None:
        if self.can_run_again or self._net_lifted:
            wanted = self._double_checking and self.phase != "optimizer"
        else:
            wanted = self.planner.troubled or (not self.compiled and (self._needs_net or self.site.short_tail))
        wanted = wanted and bool(self._undos) and not self.job.models.unsupported
        if wanted != self._net_is_up and not in_backward():  # backward's threads have mode stacks of their own
            self._net_is_up = wanted
            insert_mode(self.net, self._mode_depth) if wanted else remove_mode(self.net)

    @contextmanager
    def _without_net(self) -> Iterator[None]:
        before, self._net_lifted = self._net_lifted, True
        self.sync_net()
        try:
            yield
        finally:
            self._net_lifted = before
            self.sync_net()

    def _meet(self, modules: list[nn.Module]) -> None:
        if self.job.hint is not None:
            self.job.hint.apply_to_models()
        if self.attempt is not None:
            self.attempt.note_buffers(modules)

    def _before_collective(self) -> None:
        if in_backward():
            return  # DDP's and FSDP's own, or the counterpart of one that forward has announced
        if self.job.splitter.slicing or self.planner.checkpoint.running:
            raise CollectiveAhead
        if self.attempt is not None:
            self.attempt.refuse("the step calls a collective")
        self.communicated, self._net_lifted, self._model_can_run_again = True, False, False
        self.commit()

    # The model's calls

    def _call_root(self, module: nn.Module, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.may_hold_loop and self.updated and self._starts_another_step(module):
            self.finish()  # one `with guard:` round a loop: each update ends a step
            self._begin()
        self._first_root = self._first_root or id(module)
        job, known = self.job, self.job.models.roots[module]
        if job.models.unsupported:
            self._announce_unsupported()
            return call(*args, **kwargs)
        if job.ranks is None and is_distributed() and (known.communicates or communicates(module)):
            job.ranks = Ranks(job.report.hear)
            job.report.forward = job.ranks.post if job.ranks.rank else functools.partial(_post_to_self, job)
        if known.communicates or (known.updates_in_backward and torch.is_grad_enabled()):
            reason = "the model talks to other ranks" if known.communicates else "gradient hooks may update weights"
            if self.attempt is not None:
                self.attempt.refuse(reason)
            self.commit()
        if self.attempt is not None and self.attempt.model_rows is not None:
            self.attempt.model_rows = Batch((args, kwargs), job.options.batch_dim).rows
        if not self.shape.rows:
            batch = Batch((args, kwargs), job.options.batch_dim)
            self.take_shape(Shape(batch.rows, batch.size))
            self.start_measuring()
        if not is_ddp(module):
            return self._run_model(known, module, call, args, kwargs)
        if self.attempt is not None and has_fixed_schedule(module):
            self.attempt.refuse("this DDP expects the same backward pass in every step")
        repeating = self.attempt is not None and self.attempt.repeats
        undos = self.replicas.install(module, repeating, functools.partial(self._prepare_replica, module))
        undos.append(divert_calls(module.module, functools.partial(self._run_model, known), outermost=True))
        try:
            return call(*args, **kwargs)
        finally:
            undo_all(undos)

    def _starts_another_step(self, module: nn.Module) -> bool:
        """A GAN calls its critic again after updating it, so a step ends only when every model has had its update."""
        if len(self.updated) > len(set(self.updated)):
            return True
        optimizers = filter(None, (reference() for reference in self.updated))
        stepped = {id(p) for optimizer in optimizers for group in optimizer.param_groups for p in group["params"]}
        models = [[id(p) for p in known.parameters if p.requires_grad] for known in self.job.models.known.values()]
        return id(module) == self._first_root and all(not its or not stepped.isdisjoint(its) for its in models)

    def _prepare_replica(self, ddp: nn.Module, prepare: Callable[[], Any]) -> Any:
        # DDP builds its buckets again in the second step, and that must not be left half done.
        with RetryOperators(self.relieve) if self.site.visits < 2 or self.planner.troubled else nullcontext():
            prepared = prepare()
        if self.attempt is not None and (stateful := [member for member in ddp.modules() if own_buffers(member)]):
            self.attempt.note_buffers(stateful, replacing=self.replicas.calls[ddp] == 1)  # now they are rank 0's
        return prepared

    def _run_model(self, known: Any, module: nn.Module, call: Call, args: Any, kwargs: Any) -> Any:
        self.phase = "forward"
        if torch.is_grad_enabled():
            self.differentiated = True
            known.in_graph = known.in_graph or any(
                t.requires_grad for t in [*known.parameters, *tensors_of((args, kwargs))]
            )
        if not self.can_run_again:
            self.commit(needs_net=torch.is_grad_enabled() or self._needs_net)
        once_only = known.communicates or known.captures
        if self.can_run_again and (once_only or not self.site.coupled or (self.attempt and self.attempt.repeats)):
            return self._call_model(module, call, args, kwargs)  # the attempt answers an OOM
        if not once_only:
            with self._without_net():
                return self._retry_model(module, call, args, kwargs)
        self._running_model = module
        try:
            return self._call_model(module, call, args, kwargs)
        finally:
            self._running_model = None

    def _retry_model(self, module: nn.Module, call: Call, args: Any, kwargs: Any) -> Any:
        """Running only the model again replays none of the user's own code."""
        known, self.communicated = self.job.models.roots.get(module), False
        stateful = [m for m in module.modules() if own_buffers(m)] if known is None or known.with_buffers else []
        buffers = (
            retrying(lambda: Buffers(stateful, self.job.models.constant_buffers), self.relieve) if stateful else None
        )
        random, evicted = RandomState(self.job.models.where), False
        while True:
            self._model_can_run_again = True
            try:
                return self._call_model(module, call, args, kwargs)
            except Exception as error:
                self._model_can_run_again = False
                if classify(error) is None or self.communicated:
                    raise
                release(error)
                random.restore()
                self.restore_buffers(buffers)
                if self.failures and not evicted and (evicted := self._evict(thoroughly=False)):
                    continue
                situation = self.situation(error, in_graph=any(ref() is not None for ref in self.outputs))
                self.recover(error, replace(situation, shrink=None) if not self.can_run_again else situation)
                if self.attempt is not None and self.attempt.setting.scale != self.setting.scale:
                    raise StartAgain from None
                self.sync_net()
                self.start_measuring()
            finally:
                self._model_can_run_again = False

    def _call_model(self, module: nn.Module, call: Call, args: Any, kwargs: Any) -> Any:
        first_node = next_node_number()
        if self.planner.troubled:
            output = self._call_under_plan(module, call, args, kwargs)
        else:
            output = call(*args, **kwargs)
        if torch.is_grad_enabled():
            self.model_nodes.append(range(first_node, next_node_number()))
            self.outputs.extend(weakref.ref(tensor) for tensor in tensors_of(output) if tensor.requires_grad)
        return output

    def _call_under_plan(self, module: nn.Module, call: Call, args: Any, kwargs: Any) -> Any:
        setting, splitter, checkpoint = self.setting, self.job.splitter, self.planner.checkpoint
        splitter.passes = (
            self.attempt.model_passes if self.attempt and self.attempt.repeats else setting.passes(self.shape)
        )
        splitter.rows, splitter.inexact = (
            self.attempt.rows if self.attempt else self.shape.rows,
            self.site.slices_inexactly,
        )
        if splitter.passes > 1 and not (self.attempt and self.attempt.repeats):
            self._announce_split()
        checkpoint.engage(setting.blocks)
        # The compiler would not see wrappers that come and go inside a model.
        self._eager = is_compiled(module) and bool(setting.blocks or splitter.opened or self.planner.offload.streams)
        with eagerly() if self._eager else nullcontext(), self._offloading(), dropping_casts(module):
            return splitter.call(module, call, args, kwargs)

    def _plan_now(self) -> Callable[[], AbstractContextManager[None]]:
        """For a recomputation, which has to slice and skip just as its first run did."""
        splitter, checkpoint, eager = self.job.splitter, self.planner.checkpoint, self._eager
        then = splitter.slicing, splitter.passes, splitter.rows, splitter.inexact, checkpoint.count

        @contextmanager
        def as_then() -> Iterator[None]:
            now = splitter.slicing, splitter.passes, splitter.rows, splitter.inexact, checkpoint.count
            splitter.slicing, splitter.passes, splitter.rows, splitter.inexact, checkpoint.count = then
            try:
                with eagerly() if eager else nullcontext():
                    yield
            finally:
                splitter.slicing, splitter.passes, splitter.rows, splitter.inexact, checkpoint.count = now

        return as_then

    @contextmanager
    def _offloading(self) -> Iterator[None]:
        if not self.setting.offloaded or not torch.is_grad_enabled() or not self.job.device.has_host:
            yield
            return
        tuner = self.site.tuners.find(self.shape)
        budget = tuner.offload_budget(self.setting, self.shape) if tuner else float("inf")
        parking = Parking(self.job.device, self.job.models.parameters(), budget, overlap=self.setting.offloaded < 1)
        with torch.autograd.graph.saved_tensors_hooks(parking.pack, parking.unpack):
            yield
        self._offloadable += parking.offered

    def _announce_split(self) -> None:
        if not self.site.announced:
            self.site.announced = True
            reason = self.site.in_place or self.site.coupled or self.site.doubt
            cost = "one more forward pass" if torch.is_grad_enabled() else "no extra compute"
            text = f"splitting at the model ({cost}), because {reason}"
            self.planner.tell("split", self.site, self.setting, None, text)

    def _announce_unsupported(self) -> None:
        if "unsupported" not in self.job.report.warnings:
            text = f"{self.job.models.unsupported} is not supported: an out-of-memory error will not be retried"
            self.planner.tell("warning", self.site, WHOLE, None, text, warn="unsupported")
        self.commit()

    # Backward and the update

    def _backward(self, backward: Backward) -> Any:
        if in_backward() or self._own_backward:
            return backward.run()  # a reentrant checkpoint's, or the one that feeds DDP
        with self.job.models.unwatched():
            if not backward.accumulates:
                return backward.run()
            self.phase, self.trained = "backward", True
            self.outputs.extend(weakref.ref(output) for output in backward.outputs if torch.is_tensor(output))
            if self.can_run_again:
                assert self.attempt is not None
                self.attempt.backward(backward)
            else:
                self.commit()
                backward.run()
        if self.attempt is None or not self.attempt.repeats:
            self.after_backward()
            self.commit(needs_net=False)
        return None

    @contextmanager
    def unseen_backward(self) -> Iterator[None]:
        self._own_backward = True
        try:
            yield
        finally:
            self._own_backward = False

    def after_backward(self) -> None:
        self.measure()
        self.phase = "the rest of the step"
        if self.replicas.after_backward() and self.job.ranks is not None:
            self.job.ranks.reductions += 1

    def update(self, optimizer: torch.optim.Optimizer, update: Callable[..., Any]) -> Any:
        ranks = self.job.ranks

        def run(relieve: Relieve) -> Any:
            if ranks is not None:
                self.check_ranks(poll=True)
                self.planner.apply_wishes(self.site, after_update=False)
            adapter = Adapter.of(optimizer)
            chunked, failures = adapter.chunked, self.failures
            result = update(self.job.device, relieve)
            if adapter.chunked and not chunked and self.failures == failures:
                self.job.report.failures += 1
                text = "out of memory in optimizer: the update is finished a few parameters at a time (same result)"
                self.planner.tell("retry", self.site, self.setting, "optimizer", text)
            self.updated.append(weakref.ref(optimizer))
            if ranks is not None and not in_backward():
                self.planner.apply_wishes(self.site, after_update=True)
            return result

        self.job.note_optimizer(optimizer)
        return self.protected(run)

    def update_after(self, optimizer: torch.optim.Optimizer, update: Callable[..., Any]) -> Any:
        """The update that follows an `attempts` loop, by when the step has been counted."""
        self.job.steps -= 1
        try:
            return self.update(optimizer, update)
        finally:
            self.job.steps += 1
            self.publish_plan()

    def protected(self, run: Callable[[Relieve], Any]) -> Any:
        """An update, or clipping or unscaling for one: never repeated, and able to resume by itself."""
        if self.attempt is not None:
            self.attempt.refuse("the step updates the weights in the part that would be repeated")
        self.commit(needs_net=False)
        before, self.phase = self.phase, "optimizer"
        with self._without_net():
            result = run(self.relieve)
        self.phase = before
        return result

    # Measuring

    def start_measuring(self) -> None:
        self.job.splitter.largest = self.job.splitter.refused = self._offloadable = 0
        if self.planner.troubled:
            device = self.job.device
            self.planner.highest = max(self.planner.highest, device.peak() or 0) if not self.failures else 0
            self.planner.checkpoint.saved.clear()
            self._base = self.planner.baseline()
            device.reset_peak()

    def measure(self) -> None:
        peak = self.job.device.peak() if self._base is not None else None
        if peak is not None and self._base is not None:
            share = (self.setting.rows or self.shape.rows) / max(1, self.shape.rows)
            blocks = {index: saved * share for index, saved in self.planner.checkpoint.saved.items()}
            gradients = self.planner.gradient_bytes() if self.trained else 0
            self.usage = Usage(peak - self._base, gradients, blocks, self._offloadable * share)

    # After an OOM

    @property
    def trains(self) -> bool:
        """Whether the step has a backward pass, or on its first visit, whether it is likely to."""
        if self.trained or self.updated or self.site.trains is not None:
            return self.trained or bool(self.updated) or bool(self.site.trains)
        # A preview beside a step that trains may well leave gradients on.
        return self.differentiated and not any(other.trains for other in self.job.sites.values())

    def situation(self, error: BaseException, **facts: Any) -> Situation:
        splitter = self.job.splitter
        return Situation(
            self.site,
            self.shape,
            self.setting,
            self.phase,
            classify(error) or Oom(str(error)),
            self.trains or self.differentiated,
            self.failures,
            must_be_exact=not self.trains,
            before_backward=not self.trained or self.can_run_again,
            unsliceable=splitter.refused > 0 and not splitter.largest and self.setting.rows == 1,
            running=self._running_model,
            **{"shrink": self.shrink, **facts},
        )

    def restore_buffers(self, buffers: Buffers | None) -> None:
        if buffers is not None:
            try:
                changed = buffers.changed()
            except Exception as error:  # comparing takes memory too
                changed = None if classify(error) else _reraise(error)
            if changed is not None and not isinstance(changed, nn.SyncBatchNorm):
                self.job.stateful = f"{type(changed).__name__} changes its buffers"
            buffers.restore()

    def recover(
        self, error: BaseException, situation: Situation, how: Callable[[Situation], None] | None = None
    ) -> None:
        """Have the planner change something, or end the run with an account of why it can't."""
        if self.job.models.unsupported:
            raise error
        self._collect_garbage(situation)
        situation.repeats = situation.failures > 0 if situation.live else self._double_checking
        torch.clear_autocast_cache()
        self.failures += 1
        try:
            (how or self.planner.recover)(situation)
        except Stuck as stuck:
            if self.trains or not self._free_training_memory():
                self.give_up(error, stuck.text)
        self._double_checking |= not situation.live and self.setting == situation.setting
        self.setting = situation.setting

    def _collect_garbage(self, situation: Situation) -> None:
        """A full collection takes a tenth of a second, so it is kept for when tensors may be left in cycles."""
        reading = None if situation.live else self.job.device.reading()
        left = (self.planner.baseline() or 0) - (self.planner.at_start or 0)
        gc.collect(2 if (left > reading.capacity / 50 if reading else situation.failures) else 1)

    def give_up(self, error: BaseException, text: str | None) -> NoReturn:
        if text is None:
            raise error
        text = f"{text}\n{self._state_left()}"
        self.planner.tell("exhausted", self.site, self.setting, self.phase, "out of memory, with nothing left to try")
        if self.job.ranks is not None:
            text = self.job.ranks.stop_all(f"Rank {self.job.ranks.rank} can't go on, so all ranks stop. {text}")
        raise LadderExhausted(text) from error

    def give_up_in_place(self, error: BaseException) -> NoReturn:
        """For an error that no operator raised, or that came where none was being retried."""
        oom = classify(error)
        text = f"Step {self.job.steps} ran out of memory where it can be neither run again nor finished in place."
        self.give_up(error, text if oom is not None and oom.certain and not self.job.models.unsupported else None)

    def _state_left(self) -> str:
        if self.phase == "optimizer":
            return "This batch's gradients are complete, and its update has not been completed."
        if self.updated:
            return "This batch's update has been applied, and the code after it has not finished."
        if self.trained and not (self.can_run_again and self.attempt and self.attempt.gradients_are_clean):
            return "The weights are as before this batch, but the gradients hold part of it: zero them before going on."
        return "The weights, gradients and optimizer state are as they were before this batch."

    def protect(self, call: Callable[[], T]) -> T:
        """Run a piece of the guard's own work, which changes nothing if it fails."""
        before, self.phase = self.phase, "the guard's own work"
        result = retrying(call, self.relieve)
        self.phase = before
        return result

    def _relieve_operator(self, error: BaseException, tries: int) -> None:
        if not (self.can_run_again or self._net_lifted):
            self.relieve(error, tries)
        elif tries:
            raise error

    def relieve(self, error: BaseException, tries: int) -> None:
        """Make room for one operator, or raise."""
        if self.job.models.unsupported or self._model_can_run_again:
            raise error
        phase = "backward" if in_backward() and self.phase != "optimizer" else self.phase
        if tries == 0 and self.rescued and self._evict(thoroughly=False):
            return
        if tries == 1 and (self._evict(thoroughly=True) or (not self.trains and self._free_training_memory())):
            return
        situation = replace(self.situation(error, live=True, in_graph=True), phase=phase, failures=tries)
        self.recover(error, situation)
        if not tries and phase in ("forward", "backward"):
            self._evict(thoroughly=False)
            if not self.rescued and self.shape.rows and not (self.updated and phase == "forward"):
                self.rescued = True
                self.planner.rescued(replace(self.situation(error), phase=phase))

    def _evict(self, thoroughly: bool) -> bool:
        """Move saved activations to the host."""
        if not self.job.device.has_host:
            return False
        parking = Parking(self.job.device, self.job.models.parameters(), float("inf"))
        known = [node for ref in self.outputs if (tensor := ref()) is not None and (node := graph_of(tensor))]
        with self.job.models.unwatched():
            parking.evict(live_graphs() if thoroughly else known)
            evict_recomputed(parking)
        return parking.moved > 0

    def _free_training_memory(self) -> bool:
        if self._state_was_parked or not self.job.device.has_host:
            return False
        self._state_was_parked = self.site.frees_training_memory = True
        moved = self.planner.offload.park_training_memory()
        if moved and self.failures:
            text = "optimizer state and gradients wait in host memory while this step, which doesn't train, runs"
            self.planner.tell("rung", self.site, self.setting, self.phase, f"out of memory: {text}")
        return moved > 0

    def _return_training_memory(self) -> None:
        # The state comes back by itself, when a training step finds room for it.
        if self.planner.offload.parked_gradients:
            retrying(self.planner.offload.restore_gradients, self.relieve)

    def check_ranks(self, cause: BaseException | None = None, poll: bool = False) -> None:
        ranks = self.job.ranks
        if ranks is not None and poll:
            ranks.poll()
        if ranks is not None and ranks.fatal is not None:
            raise LadderExhausted(ranks.fatal) from cause


class StartAgain(BaseException):
    """The plan has changed in a way that takes a new attempt."""


def release(error: BaseException | None) -> None:
    """Let go of the tensors in the frames that an error, or one that led to it, passed through."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        traceback.clear_frames(error.__traceback__)
        error = error.__cause__ or error.__context__


def _reraise(error: BaseException) -> NoReturn:
    raise error


def _post_to_self(job: Any, **message: Any) -> None:
    job.report.hear({"rank": 0, **message})
