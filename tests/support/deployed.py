"""The app with every kind of source, deployed to MiniStack by the real CDK CLI."""

import json
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

from routed.cli.emulator import running_emulator
from routed.cli.project import Project
from routed.runtime.aws.outputs import sources_in
from routed.runtime.aws.wiring import queue_url
from tests.support.projects import EVERYTHING, ROOT

ROUTED = str(Path(sys.executable).with_name("routed"))


def eventually(condition, seconds=120, pause=0.25):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(pause)
    return result


def copy_of_everything(folder):
    root = shutil.copytree(EVERYTHING, folder / "app", ignore=shutil.ignore_patterns("__pycache__"))
    (root / "node_modules").symlink_to(ROOT / "node_modules")
    (folder / "journal").touch()
    return root


class Deployed:
    def __init__(self, emulator, root, stack="Everything"):
        self.emulator, self.root, self.project, self.stack = emulator, root, Project(root, {}), stack
        self.sqs = emulator.client("sqs")
        emulator.deploy(self.project)
        self.sources = self.read_sources()

    def read_sources(self):
        [stack] = self.emulator.client("cloudformation").describe_stacks(StackName=self.stack)["Stacks"]
        return {each.source: each for each in sources_in(stack)}

    def redeploy(self, file, old, new):
        text = (self.root / file).read_text()
        assert old in text
        (self.root / file).write_text(text.replace(old, new))
        self.emulator.deploy(self.project)

    def finished(self, source, prefix=""):
        lines = (line.split(" ", 1) for line in (self.root.parent / "journal").read_text().splitlines())
        return [what for name, what in lines if name == source and what.startswith(prefix)]

    def send(self, source, *bodies, key="Job", group=None, **more):
        attributes = {
            name: {"DataType": "String", "StringValue": each} for name, each in (more | {"event_type": key}).items()
        }
        for start in range(0, len(bodies), 10):
            entries = [
                {
                    "Id": str(n),
                    "MessageBody": body if isinstance(body, str) else json.dumps(body),
                    "MessageAttributes": attributes,
                }
                | ({"MessageGroupId": group, "MessageDeduplicationId": str(time.time_ns())} if group else {})
                for n, body in enumerate(bodies[start : start + 10])
            ]
            assert not self.sqs.send_message_batch(QueueUrl=queue_url(self.sources[source].queue), Entries=entries).get(
                "Failed"
            )

    def held(self, source, dead=False):
        """How many messages the source's queue, or its dead-letter queue, holds."""

        def attributes(arn):
            return self.sqs.get_queue_attributes(QueueUrl=queue_url(arn), AttributeNames=["All"])["Attributes"]

        found = attributes(self.sources[source].queue or self.sources[source].failure_queue)
        if dead and "RedrivePolicy" in found:
            found = attributes(json.loads(found["RedrivePolicy"])["deadLetterTargetArn"])
        return int(found["ApproximateNumberOfMessages"]) + int(found["ApproximateNumberOfMessagesNotVisible"])

    def start(self, *arguments):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        return subprocess.Popen([ROUTED, *arguments], cwd=self.root, env=self.emulator.environment, text=True, **pipes)

    def routed(self, *arguments, status=0, typed=""):
        """What the command printed: its JSON if it was asked for, else its output and errors."""
        process = self.start(*arguments)
        output, errors = process.communicate(typed, timeout=240)
        assert process.returncode == status, output + errors
        return json.loads(output) if "--json" in arguments else output + errors

    def letters(self, source):
        return self.routed("dlq", "show", source, "--limit", "5000", "--json")


@contextmanager
def deployed_everything(folder):
    with running_emulator() as emulator:
        yield Deployed(emulator, copy_of_everything(folder))
