<?xml version="1.0" encoding="UTF-8"?>
<OpenSimDocument Version="40000">
<MarkerSet name="markerset"><objects>
  {% for marker in model.list_markers() %}
  <Marker name="{{ marker.name }}">
    <socket_parent_frame>/bodyset/{{ marker.body }}</socket_parent_frame>
    <location>{{ marker.location | join(" ") }}</location>
    <fixed>{{ marker.is_joint_center | lower }}</fixed>
  </Marker>
  {% endfor %}
</objects></MarkerSet>
</OpenSimDocument>
