"""Moving each action toward what its incident's newest revision calls for.

Decisions follow from that revision and the journal, never from a message's arrival, so reading the topic
again changes nothing. A step is stored before its target is called, and its result after.
"""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace

from hoplens.mitigate import guards, trials
from hoplens.mitigate.incident import Incident
from hoplens.mitigate.journal import Action, Journal
from hoplens.mitigate.outcome import judge
from hoplens.mitigate.policy import Change, Policy, Rule
from hoplens.mitigate.targets.base import Hold, Job, OverriddenError, Target, TargetError

_WATCH_S = 30
"""How often a standing action is compared with its target, and an alert is sent again."""
_SETTLED = ("done", "uncertain", "kept", "undo_failed")
_MAX_PAUSE_S = 300
_TIDY_S = 3600
_FORGET_S = 8 * 86_400
"""Longer than any cooldown, window or expiry that a policy can set."""


class Mitigator:
    def __init__(self, policy: Policy, targets: Mapping[str, Target], journal: Journal) -> None:
        self.journal = journal
        self._policy, self._rules, self._targets = policy, policy.rules, targets
        self._clock = journal.clock
        self._incidents: dict[int, Incident] = {}
        self._watched: dict[int, float] = {}
        self._probed: dict[int, float] = {}
        self._tidied = 0.0
        # The topic may have lost the incidents of actions that still stand.
        for action in journal.actions.values():
            if (action.standing or action.state == "on_trial") and action.incident:
                self.take(Incident.parse(action.incident))

    def take(self, incident: Incident) -> None:
        known = self._incidents.get(int(incident.id))
        if known is None or incident.revision > known.revision:
            self._incidents[int(incident.id)] = incident

    def work(self) -> Iterator[None]:
        """Do all that is due. It yields between actions, and may be dropped there."""
        for action in self._standing():
            self._tend(action)
            yield
        limits, now = self._policy.guards, self._clock()
        guards.trip_on_failures(limits, self.journal)
        wanted = [(n, r, i) for n, r in self._rules.items() for i in self._incidents.values() if r.matches(i)]
        # Neither a backlog of old incidents nor watching a slow target may hold up a fresh incident.
        for name, rule, incident in sorted(wanted, key=lambda it: bool(guards.stale(limits, it[2], now))):
            for known in self._next_actions(name, rule, incident):
                self._consider(known, rule, incident)
                yield
        self._end_trials()
        self._tidy()
        for action in sorted(self._standing(), key=lambda it: self._watched.get(it.id, 0)):
            if action.state in _SETTLED and action.rule in self._rules:
                self._watch(self._job(action))
                yield

    @property
    def nodes_out(self) -> int:
        return len({action.node for action in self._standing() if action.takes_node_out})

    def problems(self) -> Iterator[str]:
        """What needs a person."""
        if block := guards.tripped(self.journal):
            yield block.detail
        for action in self.journal.actions.values():
            what = f"{action.rule} for incident {action.incident_id}"
            if action.state == "undo_failed":
                yield f"{what} could not be undone; undo it yourself, then --release the incident"
            elif action.standing and action.rule not in self._rules:
                yield f"{what} still stands, but its rule is gone; put it back, or --release the incident"

    def _standing(self) -> list[Action]:
        return [action for action in self.journal.actions.values() if action.standing]

    def _job(self, action: Action) -> Job:
        return Job(action, self._incidents[action.incident_id or 0])

    def _next_actions(self, name: str, rule: Rule, incident: Incident) -> Iterator[Action]:
        """The rule's one action for the incident, or the latest for each of its replicas."""
        if not (rule.on_replica and incident.replicas):
            yield self.journal.get(rule.kind, name, int(incident.id))
            return
        for replica in (self._policy.replicas.get(own, own) for own in incident.replicas):
            for ejection in itertools.count(1):
                action = self.journal.get(rule.kind, name, int(incident.id), replica, ejection)
                if action.state == "on_trial" and trials.has_failed(action, incident):
                    action = self.journal.record(action, "undone", "it failed its trial", guard="trial")
                if action.guard != "trial":
                    break
            yield action

    def _end_trials(self) -> None:
        for action in [action for action in self.journal.actions.values() if action.state == "on_trial"]:
            if not (incident := self._incidents[action.incident_id or 0]).open:
                helped, detail = judge(incident, incident)
                helped = None if action.dry_run else helped
                self.journal.record(action, "undone", detail, checked=self._clock(), helped=helped)

    def _consider(self, known: Action, rule: Rule, incident: Incident) -> None:
        if known.state not in ("new", "blocked"):
            return
        action = replace(
            known,
            cause=incident.cause,
            service=incident.service,
            node=incident.node and self._policy.nodes.get(incident.node, incident.node),
            takes_node_out=rule.removes_node,
        )
        if self._released(action):
            return
        block = guards.first_block(self._policy.guards, rule, Job(action, incident), self.journal)
        if block is None:
            action = replace(action, incident=incident.model_dump_json(), started=self._clock())
            self._apply(rule, Job(replace(action, wait_before_ms=incident.observed_wait_ms), incident))
        # The guard that held an action back says more than that its time has since run out.
        elif known.state == "new" or block.guard not in (known.guard, "resolved", "expired"):
            self.journal.record(action, "blocked", block.detail, guard=block.guard)

    def _tend(self, action: Action) -> None:
        rule, job = self._rules.get(action.rule), self._job(action)
        if rule is None or action.state == "undo_failed":
            # Only a release that came after the failure can be a person's answer to it.
            if self._released(action) and self.journal.release(action.incident_id).time >= action.time:
                self.journal.record(action, "released", "written off by a person")
        elif action.state == "started":
            self._recover(rule, job)
        elif action.state == "retrying":
            self._retry(rule, job)
        elif action.state == "undoing":
            self._resume_undo(rule, job)
        elif self._released(action):
            self._undo(rule, job, "released by a person")
        elif isinstance(rule, Change):
            self._end_if_due(rule, Job(self._check(rule, job), job.incident))
        elif not job.incident.open:
            self._undo(rule, job, "the incident resolved")

    def _apply(self, rule: Rule, job: Job) -> None:
        action = self.journal.record(job.action, "started", attempt=job.action.attempt + 1)
        target = self._targets[action.rule]
        try:
            detail = target.apply(Job(action, job.incident))
        except OverriddenError as error:
            self.journal.record(action, "overridden", str(error), guard="person")
        except TargetError as error:
            action = replace(action, in_doubt=action.in_doubt or error.in_doubt)
            if error.retry and action.attempt < rule.attempts:
                self.journal.record(action, "retrying", str(error))
            else:
                self._give_up(action, str(error))
        else:
            self.journal.record(action, "done", detail, in_doubt=False)
            self._watched[action.id] = self._clock()

    def _give_up(self, action: Action, detail: str, guard: str | None = None) -> None:
        self.journal.record(action, "uncertain" if action.in_doubt else "failed", detail, guard=guard)

    def _recover(self, rule: Rule, job: Job) -> None:
        """The last process ended between storing the step and storing its result."""
        action, target = replace(job.action, in_doubt=True), self._targets[job.action.rule]
        if self._hold(job) is Hold.OURS:
            self.journal.record(action, "done", "found in effect after a restart", in_doubt=False)
        elif target.repeatable and action.attempt < rule.attempts:
            self.journal.record(action, "retrying", "interrupted")
        else:
            self._give_up(action, "interrupted, and not repeated since it may have taken effect")

    def _retry(self, rule: Rule, job: Job) -> None:
        action = job.action
        block = guards.held_back(self._policy.guards, job.incident, self._clock())
        if block := block or (guards.tripped(self.journal) if action.is_change else None):
            self._give_up(action, f"not tried again: {block.detail}", block.guard)
        elif self._released(action):
            self._give_up(action, "not tried again: released by a person")
        elif self._is_due(rule, action):
            self._apply(rule, job)

    def _end_if_due(self, rule: Change, job: Job) -> None:
        action, incident = job
        over = incident.resolution in (*rule.undo_on, None) or not self._targets[action.rule].undoable
        over = over and not incident.open
        useless = action.helped is False and rule.undo_if_no_help
        held = self._clock() - (action.started or 0) >= rule.hold_s
        if (useless or (over and held)) and not self._is_still_needed(action):
            self._undo(rule, job, "the incident resolved" if over else "it did not help")
        elif (
            incident.open and trials.is_due(rule, action, self._clock()) and not self._is_still_needed(action)
        ):
            self._begin_trial(rule, job)
        elif not (incident.open or over or action.state == "kept"):
            self.journal.record(action, "kept", f"the incident ended as {incident.resolution}; see --release")

    def _begin_trial(self, rule: Change, job: Job) -> None:
        action = job.action
        if self._clock() - self._probed.get(action.id, 0) < _WATCH_S:
            return
        self._probed[action.id] = self._clock()
        if (problem := trials.probe_problem(rule, action, self.journal.store)) is None:
            self._undo(rule, job, "a trial, to see whether the replica has recovered")
        elif action.detail != (detail := f"it stays out, since its probe failed: {problem}"):
            self.journal.record(action, action.state, detail)

    def _check(self, rule: Change, job: Job) -> Action:
        action, incident = job
        now = self._clock()
        if action.checked is not None or (incident.open and now - (action.started or 0) < rule.check_after_s):
            return action
        if incident.open and rule.on_replica and rule.takes_out:
            # The incident's wait is that of the replica, which now gets no requests.
            return action
        helped, detail = judge(job.decided_on, incident)
        if action.dry_run:
            helped, detail = None, f"nothing was done, and {detail}"
        after_ms = incident.observed_wait_ms
        return self.journal.record(
            action, action.state, detail, checked=now, helped=helped, wait_after_ms=after_ms
        )

    def _is_still_needed(self, action: Action) -> bool:
        """Whether another open incident relies on this action, having found it done."""
        return any(
            other.guard == "already_done"
            and other.incident_id != action.incident_id
            and guards.holds_for(action, other)
            and (incident := self._incidents.get(other.incident_id or 0)) is not None
            and incident.open
            and not self._released(other)
            for other in self.journal.actions.values()
        )

    def _undo(self, rule: Rule, job: Job, reason: str) -> None:
        action, target = job.action, self._targets[job.action.rule]
        if not target.undoable:
            self.journal.record(action, "released", f"{reason}; the rule has no undo")
            return
        attempt = action.attempt + 1 if action.state == "undoing" else 1
        # Until its result is stored, this try may or may not have taken effect.
        action = self.journal.record(action, "undoing", reason, attempt=attempt, in_doubt=True)
        try:
            detail = target.undo(Job(replace(action, in_doubt=job.action.in_doubt), job.incident))
        except OverriddenError as error:
            self.journal.record(action, "overridden", str(error), guard="person", in_doubt=False)
        except TargetError as error:
            state = "undoing" if error.retry and attempt < rule.attempts else "undo_failed"
            self.journal.record(action, state, str(error), in_doubt=error.in_doubt and target.repeatable)
        else:
            if job.incident.open and trials.has_trials(rule) and not self._released(action):
                now = job.incident.model_dump_json()
                self.journal.record(action, "on_trial", detail, in_doubt=False, incident=now)
            else:
                self.journal.record(action, "undone", detail, in_doubt=False)

    def _resume_undo(self, rule: Rule, job: Job) -> None:
        action, target = job.action, self._targets[job.action.rule]
        if action.in_doubt and not target.repeatable and (hold := self._hold(job)) is not Hold.OURS:
            # A notice leaves nothing behind that a person would have to put right.
            state = "undone" if hold is Hold.FREE or not action.is_change else "undo_failed"
            self.journal.record(action, state, "interrupted, and not repeated since it may have taken effect")
        elif self._is_due(rule, action):
            self._undo(rule, job, "trying again")

    def _watch(self, job: Job) -> None:
        action = job.action
        if self._clock() - self._watched.get(action.id, 0) < _WATCH_S:
            return
        self._watched[action.id] = self._clock()
        try:
            if job.incident.open and action.state != "undo_failed":
                self._targets[action.rule].refresh(job)
        except TargetError as error:
            if action.detail != (detail := f"not refreshed: {error}"):
                self.journal.record(action, action.state, detail)
        hold = self._hold(job)
        if hold is Hold.OURS and action.state == "uncertain":
            self.journal.record(action, "done", "found in effect", in_doubt=False)
        elif hold is Hold.FREE and action.state == "uncertain":
            self.journal.record(action, "failed", "found not to be in effect", in_doubt=False)
        elif hold in (Hold.FREE, Hold.THEIRS):
            self.journal.record(action, "overridden", "someone else has changed it", guard="person")

    def _hold(self, job: Job) -> Hold | None:
        try:
            return self._targets[job.action.rule].hold(job)
        except TargetError:
            return None

    def _is_due(self, rule: Rule, action: Action) -> bool:
        return self._clock() - action.time >= min(rule.retry_s * 2.0 ** (action.attempt - 1), _MAX_PAUSE_S)

    def _released(self, action: Action) -> bool:
        return self.journal.release(action.incident_id).state == "requested"

    def _tidy(self) -> None:
        """Forget what can no longer matter, and keep the store's retention from dropping what does."""
        now, actions = self._clock(), self.journal.actions
        needed = {
            a.incident_id
            for a in actions.values()
            if a.standing or a.state == "on_trial" or a.guard == "already_done"
        }
        self._incidents = {
            number: incident
            for number, incident in self._incidents.items()
            if number in needed or abs(incident.age_s(now)) <= self._policy.guards.max_age_s
        }
        if now - self._tidied < _TIDY_S:
            return
        still_open = {number for number, incident in self._incidents.items() if incident.open}
        live = {
            a.id: a
            for a in actions.values()
            if a.standing or a.action == "breaker" or a.incident_id in still_open
        }
        self.journal.rewrite(live.values())
        self.journal.actions = {n: a for n, a in actions.items() if n in live or now - a.time < _FORGET_S}
        self._watched = {number: at for number, at in self._watched.items() if number in live}
        self._probed, self._tidied = {}, now
