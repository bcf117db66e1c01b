"""A virtual studio that renders takes with ground truth.

`simulate`, `board` and `sfp_set` are the entry points. They build on the subpackages:

- `scene`: the room and the clothed subjects, as meshes.
- `motion`: built-in actions, motion file readers, and placement of a clip on the stage.
- `sensors`: the camera rig, the renderer and the sensor noise models.
- `live`: capture nodes whose sensors replay a rendered loop in real time.
"""
