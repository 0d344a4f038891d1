"""A run's progress on a terminal: a bar in place of the training lines."""

from rich import console, progress

from reloom.training.callbacks import Metrics, ProgressLog, Status


class ProgressBar(ProgressLog):
    def __init__(self) -> None:
        super().__init__()
        columns = progress.MofNCompleteColumn(), progress.BarColumn(), progress.TextColumn("{task.description}")
        self._bar = progress.Progress(
            *columns, console=console.Console(stderr=True), refresh_per_second=2, redirect_stdout=False
        )
        self._task = self._bar.add_task("")

    def on_start(self, status: Status) -> None:
        self._bar.update(self._task, total=status.total_steps, completed=status.step)
        if status.is_chief:
            self._bar.start()

    def on_step(self, status: Status, metrics: Metrics) -> None:
        super().on_step(status, metrics)
        description = self.describe(status, metrics)
        self._bar.update(self._task, total=status.total_steps, completed=status.step, description=description)

    def log_training(self, status: Status, metrics: Metrics) -> None:
        """The bar shows it."""

    def on_end(self, status: Status) -> None:
        if status.is_chief:
            self._bar.stop()
