# PostgreSQL and SeaweedFS for a trial. Their data ends with their pods.
apiVersion: v1
kind: Service
metadata: {name: postgres}
spec:
  selector: {app: postgres}
  ports: [{port: 5432}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: postgres}
spec:
  selector:
    matchLabels: {app: postgres}
  template:
    metadata:
      labels: {app: postgres}
    spec:
      containers:
        - name: postgres
          image: postgres:17
          env:
            - {name: POSTGRES_USER, value: skerry}
            - name: POSTGRES_PASSWORD
              valueFrom: {secretKeyRef: {name: skerry-database, key: password}}
---
apiVersion: v1
kind: Service
metadata: {name: s3}
spec:
  selector: {app: s3}
  ports: [{port: 8333}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: s3}
spec:
  selector:
    matchLabels: {app: s3}
  template:
    metadata:
      labels: {app: s3}
    spec:
      containers:
        - name: s3
          image: chrislusf/seaweedfs:4.18
          args: [server, -ip=127.0.0.1, -s3, -s3.ip.bind=0.0.0.0]
          envFrom:
            - secretRef: {name: skerry-s3}
