# Keeps room for six more pods like those of the Deployment `render`, so that they need not wait for a VM.
apiVersion: autoscaling.x-k8s.io/v1beta1
kind: CapacityBuffer
metadata:
  name: render
spec:
  scalableRef: {apiGroup: apps, kind: Deployment, name: render}
  replicas: 6
