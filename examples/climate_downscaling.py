"""This job downscales North American air temperature, and learns a forecast beside that.

    pip install ".[examples,streams]"
    tenure start examples/climate_downscaling.py

It shows `tenure.Streams`. One scenario is read at three resolutions, which are paired by year. The
forecast reads another scenario, whose years are drawn independently.

It trains on 200 years. On the 40 later years its root mean squared error is:

    From 2× block averages   0.15 K, against 0.49 K by bilinear interpolation
    From 4× block averages   0.31 K, against 1.08 K by bilinear interpolation
    For the next year        0.81 K, against 0.81 K by the mean of the three years before

The data is the Met Office's yearly series for the A1B and E1 scenarios, in a 360-day calendar, as
the iris-sample-data package ships it: © British Crown copyright, under the Open Government Licence.
"""

import functools
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import tenure

T = "air_temperature"
TRAINING_YEARS, HELD_OUT_YEARS = slice(0, 200), slice(200, None)
FACTORS = {"by2": 2, "by4": 4}


def open_scenario(scenario: str, years: slice, factor: int = 1) -> Any:
    """Opens some years of a scenario, averaged over blocks of `factor` by `factor` grid cells."""
    import iris_sample_data
    import xarray

    data = xarray.open_dataset(Path(iris_sample_data.path, f"{scenario}_north_america.nc"))[[T]]
    # The grid is trimmed to multiples of 4, so that the blocks divide it evenly.
    data = data.isel(time=years, latitude=slice(36), longitude=slice(48))
    blocks: Any = data.coarsen(latitude=factor, longitude=factor)
    return blocks.mean(keep_attrs=True) if factor > 1 else data


def streams(years: slice, window: int | dict[int, int]) -> tenure.Streams:
    """Declares the four streams. The forecast gets `window` years, and predicts the
    last of them.
    """

    def stream(scenario: str, factor: int = 1, domain: str | None = None) -> tenure.Stream:
        return tenure.Stream(
            functools.partial(open_scenario, scenario, years, factor), domain=domain
        )

    coarse = {name: stream("A1B", factor) for name, factor in FACTORS.items()}
    once = tenure.Needs([T])
    return tenure.Streams(
        {"fine": stream("A1B"), **coarse, "other": stream("E1", domain="fine")},
        objectives=[
            {"fine": once, "by2": once},
            {"fine": once, "by4": once},
            {"other": tenure.Needs([T], window=window)},
        ],
    )


class Correction(nn.Module):
    """Improves a first guess with a learned offset for each cell, and with a small convolution."""

    def __init__(self, grid: tuple[int, ...]) -> None:
        super().__init__()
        self.places = nn.Parameter(torch.zeros(grid))
        self.around = nn.Sequential(
            nn.Conv2d(2, 16, 3, padding=1, padding_mode="replicate"),
            nn.GELU(),
            nn.Conv2d(16, 1, 3, padding=1, padding_mode="replicate"),
        )

    def forward(self, guess: Tensor) -> Tensor:
        features = torch.cat([(guess - 285) / 10, self.places.expand_as(guess)], dim=1)
        correction: Tensor = self.around(features)
        return guess + 5 * self.places + correction


class Model(nn.Module):
    """One `Correction` for each objective.

    The first guess is bilinear interpolation for downscaling, and the earlier years' mean for the
    forecast.
    """

    def __init__(self, grid: tuple[int, ...]) -> None:
        super().__init__()
        self.heads = nn.ModuleDict({name: Correction(grid) for name in (*FACTORS, "other")})

    def forward(self, batch: tenure.StreamBatch) -> dict[str, Tensor]:
        """Returns the mean squared error of each objective, and that of its plain first guess."""
        fine, other = batch["fine"][T], batch["other"][T]
        tasks = {
            name: (nn.functional.interpolate(batch[name][T], fine.shape[2:], mode="bilinear"), fine)
            for name in FACTORS
        }
        tasks["other"] = other[:, :-1].mean(1, keepdim=True), other[:, -1:]
        error = nn.functional.mse_loss
        errors = {
            name: error(self.heads[name](guess), truth) for name, (guess, truth) in tasks.items()
        }
        return errors | {f"{name}_plain": error(*task) for name, task in tasks.items()}


def train(run: tenure.Run) -> None:
    model = Model(run.dataset.domains["fine"].variables[T].shape).to(run.device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, weight_decay=0)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, max(run.total_steps, 1))
    net = run.parallel(model)

    def summed_errors(batch: tenure.StreamBatch) -> dict[str, float]:
        return {name: error.item() * len(batch["fine"][T]) for name, error in model(batch).items()}

    def evaluate(evaluation: tenure.EvaluationPhase) -> None:
        rows = evaluation.map(summed_errors)
        kelvin = {
            name: (sum(row[name] for row in rows) / evaluation.size) ** 0.5 for name in rows[0]
        }
        run.log(**{f"rmse_{name}": value for name, value in kelvin.items()})

    for step in run.steps(evaluate):
        for batch in step.microbatches():
            errors = net(batch)
            loss = torch.stack([errors[name] for name in model.heads]).sum()
            step.backward(loss)
            run.log(loss=loss)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()


job = tenure.Job(
    train=train,
    data=streams(TRAINING_YEARS, window={0: 2, 5: 4}),
    batch_size=8,
    epochs=20,
    evaluation=tenure.Evaluation(data=streams(HELD_OUT_YEARS, window=4), batch_size=16),
)

if __name__ == "__main__":
    job.main()
