import tensorflow as tf
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from gradclip import GlobalNorm, RunLog
from gradclip.tensorflow import Clipper


def test_a_run_log_takes_tensorflows_own_writer_and_tensors(tmp_path):
    weight, clipper = tf.Variable([0.0]), Clipper(GlobalNorm(1.0))
    writer = tf.summary.create_file_writer(str(tmp_path))
    log = RunLog(writer)
    for size in (3.0, 4.0):
        _, report = clipper.clip([tf.constant([size])], [weight])
        log.write(report, loss=tf.constant(2 * size), lr=tf.Variable(0.5))
    writer.close()
    events = EventAccumulator(str(tmp_path)).Reload()
    for tag, wanted in {"grad/norm": [3, 4], "loss": [6, 8], "lr": [0.5, 0.5]}.items():
        found = [(x.step, tf.make_ndarray(x.tensor_proto)) for x in events.Tensors(tag)]
        assert found == list(enumerate(wanted))
