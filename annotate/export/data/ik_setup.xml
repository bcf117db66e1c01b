<?xml version="1.0" encoding="UTF-8"?>
<OpenSimDocument Version="40000">
<InverseKinematicsTool name="subject">
  <model_file>scaled.osim</model_file>
  <marker_file>motion.trc</marker_file>
  <time_range>0 {{ "%.6f" % end_time_s }}</time_range>
  <output_motion_file>angles.mot</output_motion_file>
  <IKTaskSet><objects>
    {% for marker in model.list_markers() %}
    <IKMarkerTask name="{{ marker.name }}"><apply>true</apply><weight>{{ marker.weight }}</weight></IKMarkerTask>
    {% endfor %}
  </objects></IKTaskSet>
</InverseKinematicsTool>
</OpenSimDocument>
