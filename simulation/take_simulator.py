"""The content of one simulated take: its people, their motions and the room."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

from fitting.model.motion import Motion
from polarrig.geometry.camera import Rig
from polarrig.geometry.transforms import make_rigid_transform, transform_points
from polarrig.settings import SubjectSettings
from polarrig.skeleton import SmplJoint
from polarrig.study import Study
from polarrig.take import ActionInterval, RecordedSource, TakeInfo
from simulation.conditions import Conditions
from simulation.motion.actions import (
    ACTION_GROUPS,
    FLOOR_ACTION_NAMES,
    SEATED_GROUP,
    generate_action_sequence,
)
from simulation.motion.clip import MotionClip
from simulation.motion.interactions import generate_interaction
from simulation.motion.placement import place_clip_on_stage
from simulation.scene.room import build_chair, build_clutter, build_prop, build_room
from simulation.scene.subject import SimulatedSubject, generate_subject
from simulation.scene.surfaces import Scene, Surface, merge_surfaces
from simulation.takes import (
    compute_first_frame_time_s,
    compute_take_duration_s,
    create_take_directory,
    record_take,
)
from simulation.truth import save_truth

_CONTENT_PERIOD, _PROP_TAKE_INDEX, _FLOOR_TAKE_INDEX = 4, 1, 3
_BYSTANDER_POSITION_M = np.array([1.15, 1.35, 0])
_BYSTANDER_ACTIONS = ("presenting", "drinking", "greeting")
_WORLD_FROM_UNUSED_CHAIR = make_rigid_transform(np.array([0, 0, 0.4]), np.array([-0.8, 0.75, 0]))


@dataclass(frozen=True)
class TakeIdentifier:
    """A take's position in the study, from which PHSPD's naming scheme follows."""

    subject_number: int
    """Counted from 1."""
    take_index: int
    """Counted from 0 for each subject."""

    @property
    def action_group(self) -> int:
        return self.take_index % len(ACTION_GROUPS) + 1

    @property
    def subject_name(self) -> str:
        return f"subject{self.subject_number:02d}"

    @property
    def take_name(self) -> str:
        repetition = self.take_index // len(ACTION_GROUPS) + 1
        return f"{self.subject_name}_group{self.action_group}_time{repetition}"


@dataclass(frozen=True)
class TakeSimulator:
    """Adds takes to one study, all with the same rig and settings."""

    study: Study
    rig: Rig
    calibration: str
    conditions: Conditions
    frame_count: int
    body_model: Path | None

    @property
    def duration_s(self) -> float:
        return compute_take_duration_s(self.frame_count, self.conditions)

    def add_take(
        self,
        identifier: TakeIdentifier,
        subject: SimulatedSubject,
        named_clip: tuple[str, MotionClip] | None,
        study_index: int,
        rng: np.random.Generator,
        advance: Callable[[int], None],
    ) -> None:
        """Simulate `named_clip`, or else the take's group of built-in actions, and store it.

        `study_index` counts the takes of all subjects, and selects those with props and floor work.
        """
        # Separate generators make the motion independent of the scene content and the sensors.
        motion_rng, scene_rng, sensor_rng = rng.spawn(3)
        action_names = motion_rng.permutation(ACTION_GROUPS[identifier.action_group]).tolist()
        cycle_index, content_index = divmod(study_index, _CONTENT_PERIOD)
        is_floor_work = self.conditions.floor_work and content_index == _FLOOR_TAKE_INDEX
        if is_floor_work:
            action_names = [FLOOR_ACTION_NAMES[cycle_index % len(FLOOR_ACTION_NAMES)]]
            named_clip = None
        clip_name, clip = named_clip or ("", self._generate_clip(action_names, motion_rng))
        motion = place_clip_on_stage(clip, subject.body, self.duration_s, motion_rng)
        is_seated = identifier.action_group == SEATED_GROUP and not (clip_name or is_floor_work)
        people = {"subject": (subject, motion)}
        if (interaction := self.conditions.interaction) != "none":
            partner = generate_subject(int(motion_rng.integers(2**32)), self.body_model)
            bodies = subject.body, partner.body
            motion, partner_motion = generate_interaction(
                interaction, bodies, self.duration_s, motion_rng
            )
            people = {"subject": (subject, motion), "partner": (partner, partner_motion)}
            clip_name, clip, is_seated = interaction, replace(clip, actions=()), False
        shown = [people[role] for role in people if role != self.conditions.hidden_person]
        scene = self._build_scene(shown or [people["subject"]], is_seated, scene_rng)
        if self.conditions.props and content_index == _PROP_TAKE_INDEX:
            scene = _add_held_prop(scene, build_prop(scene_rng))

        study, rig, take_name = self.study, self.rig, identifier.take_name
        with create_take_directory(study, take_name) as directory:
            record_take(
                directory, rig, scene, self.frame_count, self.conditions, sensor_rng, advance
            )
            for role, person in people.items():
                save_truth(study, take_name, rig, *person, self.body_model, role == "partner")
            study.add_subject(identifier.subject_name, SubjectSettings(gender=subject.gender))
        actions = clip.actions or [ActionInterval(name=clip_name, start_s=0, end_s=self.duration_s)]
        study.add_take(
            TakeInfo(
                name=take_name,
                subject=identifier.subject_name,
                calibration=self.calibration,
                source=RecordedSource(),
                actions=self._convert_to_take_times(actions),
            )
        )

    def _generate_clip(self, action_names: Sequence[str], rng: np.random.Generator) -> MotionClip:
        return generate_action_sequence(action_names, self.duration_s + 0.1, rng)

    def _convert_to_take_times(
        self, actions: Sequence[ActionInterval]
    ) -> tuple[ActionInterval, ...]:
        """Make the actions' times relative to the first frame, and clamp them to the take."""
        times_s = np.array([(action.start_s, action.end_s) for action in actions])
        times_s = times_s - compute_first_frame_time_s(self.conditions)
        times_s = np.clip(times_s, 0, self.frame_count / self.conditions.fps)
        return tuple(
            ActionInterval(name=action.name, start_s=start_s, end_s=end_s)
            for action, (start_s, end_s) in zip(actions, times_s.round(3), strict=True)
            if start_s < end_s
        )

    def _build_scene(
        self,
        people: list[tuple[SimulatedSubject, Motion]],
        is_seated: bool,
        rng: np.random.Generator,
    ) -> Scene:
        static_surfaces, (subject, motion) = [build_room()], people[0]
        if self.conditions.chair and is_seated:
            static_surfaces.append(_build_chair_under_subject(subject, motion))
        elif self.conditions.chair:
            static_surfaces.append(build_chair(_WORLD_FROM_UNUSED_CHAIR))
        if self.conditions.bystander:
            bystander = generate_subject(int(rng.integers(2**32)), self.body_model, subject.gender)
            clip = self._generate_clip(_BYSTANDER_ACTIONS, rng)
            centered_motion = place_clip_on_stage(clip, bystander.body, self.duration_s, rng)
            translations = centered_motion.translations + _BYSTANDER_POSITION_M
            people.append((bystander, replace(centered_motion, translations=translations)))

        if self.conditions.clutter:
            static_surfaces.append(build_clutter(rng))

        def build_moving_surfaces(time_s: float) -> list[Surface]:
            return [person.build_surface_at(motion, time_s) for person, motion in people]

        return Scene(merge_surfaces(static_surfaces), build_moving_surfaces)


def _add_held_prop(scene: Scene, prop: Surface) -> Scene:
    """Attach `prop` to the right hand of the scene's first person."""

    def build_moving_surfaces(time_s: float) -> list[Surface]:
        surfaces = scene.surfaces_at(time_s)
        body, hand = surfaces[0].body, SmplJoint.RIGHT_HAND
        assert body is not None
        world_from_hand = make_rigid_transform(body.world_from_joint[hand], body.joints[hand])
        return [*surfaces, replace(prop, vertices=transform_points(world_from_hand, prop.vertices))]

    return replace(scene, surfaces_at=build_moving_surfaces)


def _build_chair_under_subject(subject: SimulatedSubject, motion: Motion) -> Surface:
    """Build a chair that supports the subject in the frame where the pelvis is lowest."""
    frame = motion.translations[:, 2].argmin()
    pose, translation = motion.poses[frame], motion.translations[frame]
    vertices = subject.build_surface(pose, translation).vertices
    forward = Rotation.from_rotvec(pose[SmplJoint.PELVIS]).apply([0, 0, 1])
    pelvis = subject.body.joints[SmplJoint.PELVIS] + translation
    is_above_seat = np.linalg.norm((vertices - pelvis)[:, :2], axis=1) < 0.12
    rotation_vector = np.array([0, 0, np.arctan2(forward[0], -forward[1])])
    world_from_chair = make_rigid_transform(rotation_vector, (pelvis + 0.04 * forward) * (1, 1, 0))
    return build_chair(world_from_chair, vertices[is_above_seat, 2].min() + 0.01)
