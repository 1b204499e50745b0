"""Training and test error against hidden units, epochs and set size; and what each criterion saves."""

import numpy as np
from common import KEY, command_line, each, panels, save_figure, show
from sklearn.datasets import load_diabetes

import ncjax as nc

small = command_line(__doc__).parse_args().small
parts = nc.split(KEY, nc.dataset(*load_diabetes(return_X_y=True)), (0.5, 0.2, 0.3))
train, valid, test = nc.standardize(*parts, targets=True)
net, rule, ax = nc.Network((10, 32, 1), "tanh", "linear"), nc.momentum(0.03), panels(1, 3)
seeds, epochs = range(2 if small else 32), 20 if small else 2000


def sweep(validation, stop=None, **axes):
    options = dict(epochs=epochs, reduction="mean", validation=validation, stop=stop)
    return nc.sweep(KEY, net, rule, nc.grid(**axes, seed=seeds), train, **options)


# Nothing is chosen by it here, so the test set can stand where the validation set would, and be recorded.
for panel, name, values in [(ax[0], "hidden", [0, 2, 8, 32]), (ax[1], "patterns", [25, 50, 100, 221])]:
    result = sweep(test, **{name: values[:: 3 if small else 1]})
    errors = result.to_frame().rename(columns={"validation_error": "test_error"})
    show(
        f"Diabetes, after {epochs} epochs",
        errors.groupby(name, as_index=False)[["train_error", "test_error"]].median(),
    )
    nc.plot.curves(result, log_epochs=True, ax=panel).set(
        title=f"By {name}; the dashed lines are the test set", ylim=(0.01, 2)
    )

unstopped = sweep(valid)
nc.plot.curves(unstopped, log_epochs=True, ax=ax[2]).set_title("32 hidden units, all patterns")
criteria = {
    "patience(20)": nc.stop.patience(20),
    "generalization_loss(5)": nc.stop.generalization_loss(5),
    "progress(1)": nc.stop.progress(1),
    "quotient(1)": nc.stop.quotient(1),
    "up(3)": nc.stop.up(3),
}
runs = {"none": unstopped.runs} | {
    name: sweep(valid, criteria[name]).runs for name in list(criteria)[: 1 if small else 5]
}
rows = [
    {
        "criterion": name,
        "median epochs": np.median(run.epochs),
        "test error, kept weights": np.median(each(nc.error, net, run.params, test)) / len(test),
        "last weights": np.median(each(nc.error, net, run.last_params, test)) / len(test),
    }
    for name, run in runs.items()
]
show("What each criterion costs and saves", rows)
save_figure()
