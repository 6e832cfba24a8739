"""A script's evaluations are told from the parts of training that look like them."""

import sys

import pytest
import torch

from tenure.scripts.engine import hooks
from tenure.scripts.evaluations import EvaluationWatch


class Program:
    """Makes the calls that the engine would make for a script's statements."""

    def __init__(self):
        self.watch, self.model = EvaluationWatch(), torch.nn.Linear(1, 1)

    def mode(self, is_training):
        self.watch.on_mode(self.model, is_training, sys._getframe(1))
        self.model.training = is_training

    def loop(self, has_forward=True):
        for _ in range(2):
            self.watch.on_iteration(sys._getframe())
            if has_forward:
                self.model(torch.ones(1))

    def update(self):
        self.model(torch.ones(1))
        self.watch.on_update()


def in_eval_mode(program):
    program.mode(False)
    program.loop()
    program.mode(True)


def left_in_eval_mode(program):
    program.mode(False)
    program.loop()


def without_gradients(program):
    with torch.no_grad():
        program.loop()


def averaging(program):
    with torch.no_grad():
        program.loop(has_forward=False)


def saving(program):
    program.mode(False)
    program.mode(True)


def evaluated_steps(part, when, is_before_update):
    program, found = Program(), []
    for step in range(1, 41):
        program.mode(True)
        if not is_before_update:
            program.update()
        if step in when:
            part(program)
        if is_before_update:
            program.update()
        if program.watch.take_step() is not None:
            found.append(step)
    assert sys.getprofile() is None and not hooks.is_watching
    return found


@pytest.mark.parametrize("when", [[10, 20], list(range(1, 41))])
@pytest.mark.parametrize("part", [in_eval_mode, left_in_eval_mode, without_gradients])
def test_forward_passes_after_the_update_are_an_evaluation(part, when):
    assert evaluated_steps(part, when, is_before_update=False) == when


@pytest.mark.parametrize("part", [in_eval_mode, without_gradients])
def test_before_the_update_they_are_one_unless_every_step_has_them(part):
    assert evaluated_steps(part, [10, 20], is_before_update=True) == [10, 20]
    assert evaluated_steps(part, range(1, 41), is_before_update=True) == []


@pytest.mark.parametrize("part", [averaging, saving])
def test_work_without_a_forward_pass_is_no_evaluation(part):
    assert evaluated_steps(part, [10, 20], is_before_update=False) == []


def test_training_in_eval_mode_is_no_evaluation():
    assert evaluated_steps(left_in_eval_mode, [10, 20], is_before_update=True) == []
