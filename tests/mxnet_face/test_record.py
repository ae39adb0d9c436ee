import mxnet as mx
from mxnet import autograd, gluon, nd

from gradclip.mxnet import Trainer


def test_the_log_gets_the_loss_and_the_rate_that_the_update_used():
    net, sent = gluon.nn.Dense(1, use_bias=False, in_units=1), []
    net.initialize(mx.init.Zero())
    schedule = mx.lr_scheduler.FactorScheduler(1, 0.5, base_lr=1.0)
    settings = {"learning_rate": 1.0, "lr_scheduler": schedule}
    trainer = Trainer(net, "sgd", settings, rules=[], log=lambda metrics, _: sent.append(metrics))
    for _ in range(3):
        with autograd.record():
            loss = net(nd.ones((1, 1)))
            trainer.record(loss=loss)
        loss.backward()
        trainer.step(1)
    assert [(row["loss"], row["lr"]) for row in sent] == [(0, 1), (-1, 0.5), (-1.5, 0.25)]
    assert net.weight.data().asscalar() == -1.75
