"""Dashboards that are functions. TensorBoard and W&B are in tests/torch_face/test_logging.py."""

import copy
import logging
import math
import threading

import numpy as np
import pytest

from gradclip import RunLog
from gradclip.numpy import Clipper


class Board:
    def __init__(self):
        self.rows, self.lock = {}, threading.Lock()  # a lock cannot be copied

    def __call__(self, metrics, step):
        self.rows[step] = metrics


def clip(clipper, norm):
    return clipper.clip([np.array([norm])])


def test_a_function_and_a_file_both_get_every_step(tmp_path):
    board, by_hand = Board(), Board()
    clipper = Clipper("GlobalNorm(1)", log=[board, tmp_path / "run.jsonl"])
    clipper.record(loss=np.array(3.0))
    first, second = clip(clipper, 0.5), clip(clipper, 2.0)
    assert board.rows == {0: first.metrics() | {"loss": 3}, 1: second.metrics()}
    assert len((tmp_path / "run.jsonl").read_text().splitlines()) == 3
    RunLog(by_hand).write(second, lr=0.1)
    assert by_hand.rows == {1: second.metrics() | {"lr": 0.1}}


def test_a_sampled_dashboard_misses_no_spike_skip_or_clip():
    board, norms = Board(), [0.5] * 21
    norms[3], norms[6], norms[14] = 4e5, math.nan, 1.5
    clipper = Clipper("GlobalNorm(1)", log=board, log_every=10)
    with pytest.warns(RuntimeWarning, match="Step 6"):
        for norm in norms:
            clip(clipper, norm)
    keys = ("norm_max", "clipped_steps", "skipped_steps", "steps")
    assert {step: [row[f"grad/{key}"] for key in keys] for step, row in board.rows.items()} == {
        0: [0.5, 0, 0, 1],
        3: [4e5, 1, 0, 3],
        6: [0.5, 0, 1, 3],
        10: [0.5, 0, 0, 4],
        20: [1.5, 1, 0, 10],
    }


def test_a_dashboard_that_fails_warns_once_and_stops_nothing():
    def down(metrics, step):
        raise ConnectionError("no route")

    board = Board()
    clipper = Clipper("GlobalNorm(1)", log=[down, board])
    with pytest.warns(RuntimeWarning, match="send step 0 to down: .*no route") as caught:
        assert [clip(clipper, 2.0).norm_after for _ in range(3)] == [1, 1, 1]
    assert len(caught) == 1 and list(board.rows) == [0, 1, 2]


def test_a_copy_of_a_clipper_shares_its_dashboard():
    board = Board()
    clip(copy.deepcopy(Clipper([], log=board)), 2.0)
    assert board.rows[0]["grad/norm"] == 2


@pytest.mark.parametrize("log", [3, logging.getLogger(), ["run.jsonl", None], [["run.jsonl"]]])
def test_what_is_no_log_is_refused_at_once(log):
    with pytest.raises(TypeError, match=r"log must be a path .* a W&B run"):
        Clipper([], log=log)


def test_an_empty_list_is_refused():
    with pytest.raises(ValueError, match="empty list"):
        Clipper([], log=[])
