"""Finds out at `submit` what would otherwise go wrong hours later."""

import hashlib
import os
import time
from collections.abc import Iterator
from contextlib import closing

from promalloc.client.api import Client
from promalloc.client.errors import Json, PromallocError, Refused
from promalloc.launch.granted_lease import GrantedMember, LaunchError, parse_lease
from promalloc.launch.run.parts import job_parts
from promalloc.launch.run.spec import JobSpec
from promalloc.launch.run.ssh import SshClient, check_loopback
from promalloc.runner.store.database import JobDatabase
from promalloc.runner.store.records import Submission
from promalloc.runner.task.lease import client_for, is_transient, queued_request
from promalloc.runner.task.node import NodeError, NodeLink

_TRUST_SECONDS = 600  # a login that was fine is not checked again for this long
_KILLS_AT_LOGOUT = (
    "{} ends a user's processes at logout (KillUserProcesses), which would end {}. "
    "Ask its admin to turn that off, or to add you to KillExcludeUsers."
)
_FORWARDED_AGENT = (
    "ssh to {} works only through your forwarded agent, which goes away with this login. Tasks that have not "
    "started by then will fail. Give this machine a key of its own, and `promalloc retry` runs them."
)


def check_submission(submission: Submission, database: JobDatabase) -> list[str]:
    """Tries the request and a login to one node. Returns warnings, or raises PromallocError."""
    try:
        member, terms = _likely_member(client_for(submission), submission)
    except LaunchError as error:
        raise PromallocError(str(error)) from None
    warnings, job = [], submission.spec
    if terms.get("preemptible"):
        signal = f"SIG{job.signal or 'TERM'}"
        warnings.append(f"It is preemptible: a task may get {signal}, and then be run again from its start.")
    elif job.signal and terms and not terms["max_runtime_seconds"]:
        warnings.append("The job has no max_runtime, so --signal will send nothing.")
    return warnings + (_check_login(member, job, database) if member else [])


def _check_login(member: GrantedMember, job: JobSpec, database: JobDatabase) -> list[str]:
    login = job.ssh, job.always_ssh, job.directory, *map(os.environ.get, ("SSH_AUTH_SOCK", "XDG_SESSION_ID"))
    digest, now = hashlib.sha256(ascii(login).encode()).hexdigest(), time.time()
    checked, _, checked_at = (database.fact("checked_login") or "").partition(" ")
    if checked == digest and 0 <= now - float(checked_at) < _TRUST_SECONDS:
        return []
    try:
        warnings = list(_login_warnings(member, job, database.fact("runner_id") or ""))
    except NodeError as error:
        raise PromallocError(f"The job could not start on {member.node}: {error}.") from None
    if not warnings:
        database.set_fact("checked_login", f"{digest} {now}")
    return warnings


def _likely_member(client: Client, submission: Submission) -> tuple[GrantedMember | None, Json]:
    """Returns a node that the job may get, and the dry run if it fits now. Raises Refused if it never can."""
    try:
        trial = client.allocate(dry_run=True, **queued_request(submission))
    except Refused as refusal:
        if not (refusal.code in ("busy", "over_quota") or is_transient(refusal)):
            raise
        nodes = (
            client.get_node(each["node"])
            for each in refusal.problem.get("nearest", ())
            if each["waiting_helps"]
        )
        return next((_as_member(node) for node in nodes if node["state"] == "ready"), None), {}
    check_loopback(lease := parse_lease(trial | {"lease": "trial"}), client.urls[0])
    job_parts(lease, submission.spec, "")  # the launcher may need more than was asked for
    return lease.leader, trial


def _as_member(node: Json) -> GrantedMember:
    member = {"id": "", "role": "worker", "group": None, "node": node["name"], "address": node["address"]}
    nothing = {"ports": [], "cpus": 0, "memory_bytes": 0, "gpus": [], "env": {}}
    return parse_lease({"lease": "trial", "members": [member | nothing]}).leader


def _login_warnings(member: GrantedMember, job: JobSpec, runner_id: str) -> Iterator[str]:
    def problems(ssh_client: SshClient, on: GrantedMember) -> list[str]:
        with closing(NodeLink(ssh_client, on, runner_id, on_end=None)) as link:
            return link.call(job.link_timeout, "check", job.directory).decode().split()

    ssh_client = SshClient(tuple(job.ssh), job.always_ssh)
    found = problems(ssh_client, member)
    if "no_directory" in found:
        yield f"{member.node} has no directory {job.directory}, so the job will start in your home there."
    if "kills_at_logout" in found:
        yield _KILLS_AT_LOGOUT.format(member.node, "a job there whenever its link to the runner closes")
    if ssh_client.is_local(member.address):
        return
    this_machine = _as_member({"name": "localhost", "address": "127.0.0.1"})
    if "XDG_SESSION_ID" in os.environ and "kills_at_logout" in problems(SshClient((), False), this_machine):
        yield _KILLS_AT_LOGOUT.format("This machine", "the runner, so that queued tasks wait for your return")
    if {"SSH_AUTH_SOCK", "SSH_CONNECTION"} <= os.environ.keys():
        program, *options = job.ssh
        without_agent = (program, "-o", "IdentityAgent=none", "-o", "ControlPath=none", *options)
        try:
            problems(ssh_client._replace(ssh=without_agent), member)
        except NodeError:
            yield _FORWARDED_AGENT.format(member.node)
