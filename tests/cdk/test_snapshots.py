import difflib
import json

from aws_cdk import App, Stack
from aws_cdk import aws_kinesis as kinesis

import app as example
from routed.cdk import RoutedFunction
from routed.testing import snapshot_app, snapshot_routes, snapshot_template
from tests.support.projects import function_folder, resources, routes

ROUTES = routes('Queue("q")', 'Stream("s")', 'Schedule("rate(1 day)")', 'Event("a", "K")', 'Topic("t")')


def test_the_examples_routes(snapshot):
    assert snapshot_routes(example.build(snapshot_app())) == snapshot


def test_the_examples_template(snapshot):
    assert snapshot_template(example.build(snapshot_app())) == snapshot


def stack_of(folder, registrations, app=None, sources=lambda stack: None):
    stack = Stack(app or snapshot_app(), "Test")
    function = RoutedFunction(stack, "F", entry=function_folder(folder, registrations), sources=sources(stack))
    function.function.add_alias("live")
    return stack


def test_renaming_moving_reordering_editing_and_bundling_change_nothing(tmp_path):
    reordered = "\n".join(reversed(ROUTES.replace("handle,", "renamed,").splitlines()))
    changed = stack_of(tmp_path / "elsewhere", f"def renamed(payload): return 1\n{reordered}", App())
    assert snapshot_template(changed) == snapshot_template(stack_of(tmp_path / "f", ROUTES))


def test_adding_a_schedule_adds_only_that_schedule(tmp_path):
    before = stack_of(tmp_path / "f", ROUTES)
    after = stack_of(tmp_path / "g", ROUTES + '\nr.register("New", handle, source=Schedule("rate(2 days)"))')
    template = snapshot_template(after)
    del template["Resources"][next(name for name in template["Resources"] if name.startswith("FScheduleNew"))]
    assert json.dumps(template, sort_keys=True) == json.dumps(snapshot_template(before), sort_keys=True)
    difference = difflib.ndiff(*(snapshot_routes(each).splitlines() for each in (before, after)))
    assert [line for line in difference if line[0] != " "] == ["+     New [rate(2 days) UTC] -> handle()"]


def test_renaming_a_supplied_source_keeps_its_mapping_and_so_its_position(tmp_path):
    def mapping(name):
        stack = stack_of(
            tmp_path / name, routes(f'Stream("{name}")'), None, lambda stack: {name: kinesis.Stream(stack, "S")}
        )
        return list(resources(snapshot_template(stack), "Lambda::EventSourceMapping"))

    assert mapping("old") == mapping("new") == ["FMappingstream65b32477c2a20B6C888C"]
