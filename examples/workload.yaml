# Twenty pods on the workers, of which a drain may take two at a time, and one that has no peer.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: web
spec:
  replicas: 20
  selector:
    matchLabels:
      app: web
  template:
    metadata:
      labels:
        app: web
    spec:
      nodeSelector:
        pool: workers
      containers:
        - name: web
          image: nginx
          resources:
            requests:
              cpu: 500m
              memory: 1Gi
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: web
spec:
  minAvailable: 18
  selector:
    matchLabels:
      app: web
---
# A drain starts this pod's successor, waits until that is Ready, and only then evicts it.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: login
spec:
  replicas: 1
  selector:
    matchLabels:
      app: login
  template:
    metadata:
      labels:
        app: login
    spec:
      nodeSelector:
        pool: workers
      containers:
        - name: login
          image: nginx
          readinessProbe:
            httpGet:
              port: 80
            initialDelaySeconds: 3
