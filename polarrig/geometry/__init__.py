"""3D geometry: rigid transforms, cameras, meshes, ray casting and normals from depth."""
