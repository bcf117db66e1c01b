<?xml version="1.0" encoding="UTF-8"?>
<OpenSimDocument Version="40000">
<ScaleTool name="subject">
  <GenericModelMaker>
    <model_file>generic.osim</model_file>
    <marker_set_file>markers.xml</marker_set_file>
  </GenericModelMaker>
  <ModelScaler>
    <apply>true</apply>
    <scaling_order>measurements</scaling_order>
    <MeasurementSet><objects>
      {% for segment in model.list_segments() %}
      <Measurement name="{{ segment.name }}">
        <apply>true</apply>
        <MarkerPairSet><objects>
          <MarkerPair><markers>{{ segment.scale_markers | join(" ") }}</markers></MarkerPair>
        </objects></MarkerPairSet>
        <BodyScaleSet><objects>
          <BodyScale name="{{ segment.name }}"><axes>X Y Z</axes></BodyScale>
        </objects></BodyScaleSet>
      </Measurement>
      {% endfor %}
      <Measurement name="shoulder_width">
        <apply>true</apply>
        <MarkerPairSet><objects>
          <MarkerPair><markers>RShoulder LShoulder</markers></MarkerPair>
        </objects></MarkerPairSet>
        <BodyScaleSet><objects><BodyScale name="torso"><axes>Z</axes></BodyScale></objects></BodyScaleSet>
      </Measurement>
    </objects></MeasurementSet>
    <marker_file>static.trc</marker_file>
    <time_range>0 1</time_range>
  </ModelScaler>
  <MarkerPlacer>
    <apply>true</apply>
    <IKTaskSet><objects>
      {% for marker in model.list_markers() %}
      <IKMarkerTask name="{{ marker.name }}"><apply>true</apply><weight>{{ 20 if marker.is_joint_center else 1 }}</weight></IKMarkerTask>
      {% endfor %}
      {% for name in model.STATIC_ZERO_COORDINATES %}
      <IKCoordinateTask name="{{ name }}"><apply>true</apply><weight>10</weight><value_type>manual_value</value_type><value>0</value></IKCoordinateTask>
      {% endfor %}
    </objects></IKTaskSet>
    <marker_file>static.trc</marker_file>
    <time_range>0 1</time_range>
    <output_model_file>scaled.osim</output_model_file>
  </MarkerPlacer>
</ScaleTool>
</OpenSimDocument>
