"""The public API of polarrig, and the base package that all other packages share.

Each name is imported on first use, so a capture node never loads torch or the solver.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from polarrig.errors import PolarrigError as PolarrigError
from polarrig.utils.installation import require_full_python

if TYPE_CHECKING:
    from annotate.export.run import export as export
    from annotate.labels import load_labels as load_labels
    from annotate.review.session import reviewing as reviewing
    from annotate.run import annotate as annotate
    from annotate.self_calibration.workflow import calibrate_people as calibrate_people
    from annotate.verify.run import verify as verify
    from annotate.visualization.show import show as show
    from calibration.polarizers import calibrate_polarization as calibrate_polarization
    from calibration.printing import save_board as save_board
    from calibration.workflows import calibrate_study as calibrate_study
    from calibration.workflows import calibrate_videos as calibrate_videos
    from capture.node import Node as Node
    from capture.setup import init_study as init_study
    from fitting.model_files import load_body_model as load_body_model
    from polarrig.importers.phspd import import_phspd as import_phspd
    from polarrig.importers.rgbd import import_rgbd as import_rgbd
    from polarrig.importers.videos import import_videos as import_videos
    from polarrig.marking import mark_takes as mark_takes
    from polarrig.phspd.dataset import Dataset as Dataset
    from polarrig.study import Study as Study
    from polarrig_cli.demo import demo as demo
    from polarrig_cli.doctor import doctor as doctor
    from polarrig_cli.report import report as report
    from polarrig_cli.rig import collect as collect
    from polarrig_cli.rig import operate as operate
    from polarrig_cli.rig import record as record
    from polarrig_cli.status import status as status
    from sfp_models.datasets.torch_dataset import TorchDataset as TorchDataset
    from sfp_models.evaluation import evaluate as evaluate
    from sfp_models.prediction import predict as predict
    from sfp_models.recipes import RECIPES as RECIPES
    from sfp_models.training import Options as Options
    from sfp_models.training import train as train
    from simulation.conditions import Conditions as Conditions
    from simulation.sfp_set import simulate_sfp_set as simulate_sfp_set
    from simulation.simulate import simulate as simulate
    from simulation.videos import simulate_videos as simulate_videos

MODULE_BY_NAME = {
    "Conditions": "simulation.conditions",
    "Dataset": "polarrig.phspd.dataset",
    "Node": "capture.node",
    "Options": "sfp_models.training",
    "RECIPES": "sfp_models.recipes",
    "Study": "polarrig.study",
    "TorchDataset": "sfp_models.datasets.torch_dataset",
    "annotate": "annotate.run",
    "calibrate_people": "annotate.self_calibration.workflow",
    "calibrate_polarization": "calibration.polarizers",
    "calibrate_study": "calibration.workflows",
    "calibrate_videos": "calibration.workflows",
    "collect": "polarrig_cli.rig",
    "demo": "polarrig_cli.demo",
    "doctor": "polarrig_cli.doctor",
    "evaluate": "sfp_models.evaluation",
    "export": "annotate.export.run",
    "import_phspd": "polarrig.importers.phspd",
    "import_rgbd": "polarrig.importers.rgbd",
    "import_videos": "polarrig.importers.videos",
    "init_study": "capture.setup",
    "load_body_model": "fitting.model_files",
    "load_labels": "annotate.labels",
    "mark_takes": "polarrig.marking",
    "operate": "polarrig_cli.rig",
    "predict": "sfp_models.prediction",
    "record": "polarrig_cli.rig",
    "report": "polarrig_cli.report",
    "reviewing": "annotate.review.session",
    "save_board": "calibration.printing",
    "show": "annotate.visualization.show",
    "simulate": "simulation.simulate",
    "simulate_sfp_set": "simulation.sfp_set",
    "simulate_videos": "simulation.videos",
    "status": "polarrig_cli.status",
    "train": "sfp_models.training",
    "verify": "annotate.verify.run",
}
_CAPTURE_NODE_NAMES = ("Node", "doctor")

if not TYPE_CHECKING:  # A visible __getattr__ would make type checkers accept misspelled names.
    __all__ = ["PolarrigError", *MODULE_BY_NAME]

    def __getattr__(name: str) -> object:
        if name not in MODULE_BY_NAME:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        if name not in _CAPTURE_NODE_NAMES:
            require_full_python(f"polarrig.{name}")
        return getattr(import_module(MODULE_BY_NAME[name]), name)

    def __dir__() -> list[str]:
        return __all__
