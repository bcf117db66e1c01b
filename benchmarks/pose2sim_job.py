"""Run Pose2Sim from keypoints to joint angles. Its own Python runs this file, without polarrig.

    python pose2sim_job.py PROJECT_DIRECTORY STAGE...

The settings are its defaults without plots or marker augmentation. The stage `kinematics` uses its
fastest model, and `defaultKinematics` its default one.
"""

import os
import sys
from importlib import import_module

if __name__ == "__main__":
    directory, *stages = sys.argv[1:]
    os.chdir(directory)
    os.environ["MPLBACKEND"] = "Agg"
    settings = {
        "project": {"project_dir": directory, "frame_rate": 60},
        "pose": {"pose_model": "BODY_25B"},
        "synchronization": dict.fromkeys(
            ("synchronization_gui", "display_sync_plots", "save_sync_plots"), False
        ),
        "triangulation": {"make_c3d": False},
        "filtering": {"display_figures": False, "save_filt_plots": False, "make_c3d": False},
        "kinematics": {"use_augmentation": False, "use_simple_model": "kinematics" in stages},
    }
    for stage in stages:
        function_name = "kinematics" if stage == "defaultKinematics" else stage
        getattr(import_module("Pose2Sim.Pose2Sim"), function_name)(settings)
