"""`why_not` names the test that decided. Each pass marks that line."""

import contextlib
import linecache

import pytest
import torch
from torch.fx import Node

import workbench as wb

aten = torch.ops.aten
RELU, ABS, MM = aten.relu.default, aten.abs.default, aten.mm.default
verbose, enabled = False, False


def model(x):
    product = x @ x
    return x.relu(), product.relu(), product + 1


def relus(gm):
    return gm.graph.find_nodes(op="call_function", target=RELU)


def report(node):
    name = node.name
    print(name)


def logs_afterwards(gm):
    for node in gm.graph.nodes:
        if node.target is RELU and len(node.args[0].users) == 1:  # decides
            node.target = ABS
        if verbose:
            print(node)
        if len(node.users) > 5:
            report(node)


def logs_before_it_skips(gm):
    for node in relus(gm):
        if len(node.args[0].users) != 1:  # decides
            if verbose:
                report(node)
            continue
        node.target = ABS


def collects_first(gm):
    found = []
    for node in relus(gm):
        if len(node.args[0].users) == 1:  # decides
            found.append(node)
        if verbose:
            report(node)
    for node in found:
        node.target = ABS


def flag_fails_first(gm):
    for node in relus(gm):
        ok = (
            len(node.args[0].users) == 1  # decides
            and node.args[0].target is MM
        )
        if ok:
            node.target = ABS


def flag_fails_last(gm):
    for node in relus(gm):
        is_alone = node.args[0].target is MM and len(node.args[0].users) == 1  # decides
        has_readers = len(node.users) > 0
        ok = has_readers and is_alone
        if not ok:
            continue
        node.target = ABS


def flag_is_cleared(gm):
    for node in relus(gm):
        ok = True
        if len(node.args[0].users) > 1:  # decides
            ok = False
        if node.kwargs:
            ok = False
        if ok:
            node.target = ABS


def flag_is_updated(gm):
    for node in relus(gm):
        ok = True
        if node.kwargs:
            ok = len(node.kwargs) == 1
        ok &= len(node.args[0].users) == 1
        if ok:  # decides
            node.target = ABS


def is_fusable(node):
    return (
        len(node.users) == 1  # decides
        and node.target is MM
    )


def helper_stops_short(gm):
    for node in relus(gm):
        if is_fusable(node.args[0]):
            node.target = ABS


def product_of(node):
    if node.args[0].target is not MM:
        return None
    if len(node.args[0].users) > 1:  # decides
        if verbose:
            report(node)
        return None
    return node.args[0]


def helper_gives_none(gm):
    for node in relus(gm):
        product = product_of(node)
        if product is None:
            continue
        node.target = ABS


def one_reader_objects(gm):
    for node in relus(gm):
        if all(
            user.target is RELU  # decides
            for user in node.args[0].users
        ):
            node.target = ABS


def inner_loop_breaks(gm):
    for node in relus(gm):
        for user in node.args[0].users:
            if user is not node:  # decides
                break
        else:
            node.target = ABS


def case_has_a_guard(gm):
    for node in gm.graph.nodes:
        match node.target:
            case aten.relu.default if len(node.args[0].users) == 1:  # decides
                node.target = ABS
            case aten.tanh.default:
                node.target = ABS


def case_does_not_fit(gm):
    for node in gm.graph.nodes:
        match node:
            case Node(target=aten.relu.default, args=(Node(target=aten.bmm.default),)):  # decides
                node.target = ABS
            case Node(target=aten.tanh.default):
                node.target = ABS


def catches(gm):
    for node in relus(gm):
        try:
            scale = node.meta["scale"]  # decides
        except KeyError:
            continue
        node.args = (node.args[0], scale)


def suppresses(gm):
    for node in relus(gm):
        with contextlib.suppress(IndexError):
            node.args = (node.args[1],)  # decides


def breaks_after_one(gm):
    for node in gm.graph.nodes:
        if node.target is RELU:
            node.target = ABS
            break  # decides


def returns_at_another_node(gm):
    for node in relus(gm):
        if node.args[0].op == "placeholder":
            return  # decides
        node.target = ABS


def is_switched_off(gm):
    if not enabled:  # decides
        return
    for node in relus(gm):
        node.target = ABS


def is_switched_off_inside(gm):
    for node in relus(gm):
        if node.args[0].target is MM and enabled:  # decides
            node.target = ABS


ANSWERS = {
    logs_afterwards: "`len(node.args[0].users) == 1` is false",
    logs_before_it_skips: "`len(node.args[0].users) != 1` is true",
    collects_first: "users) == 1` is false",
    flag_fails_first: "users) == 1` is false\nlen(node.args[0].users) is 2",
    flag_fails_last: "users) == 1` is false\nlen(node.args[0].users) is 2",
    flag_is_cleared: "users) > 1` is true",
    flag_is_updated: "`ok` is false",
    helper_stops_short: "`len(node.users) == 1` is false",
    helper_gives_none: "users) > 1` is true",
    one_reader_objects: "`user.target is RELU` is false",
    inner_loop_breaks: "`user is not node` is true",
    case_has_a_guard: "users) == 1` is false",
    case_does_not_fit: "`node` does not match `Node(target=aten.relu.default",
    catches: "`node.meta['scale']` raised KeyError",
    suppresses: "`node.args[1]` raised IndexError",
    breaks_after_one: "left its loop at `relu`, before it came to this node",
    returns_at_another_node: "there, `node.args[0].op == 'placeholder'` is true",
    is_switched_off: "`enabled` is false",
    is_switched_off_inside: "`enabled` is false",
}


@pytest.fixture(scope="module")
def traced():
    return wb.trace(model, torch.randn(3, 3))


@pytest.mark.parametrize("pass_", ANSWERS)
def test_the_answer_is_the_test_that_decided(traced, pass_):
    why = traced.fork().apply(pass_).why_not("relu_1")
    assert ANSWERS[pass_] in why.cause
    assert linecache.getline(__file__, int(why.source.rpartition(":")[2])).endswith("# decides\n")
