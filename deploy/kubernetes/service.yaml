apiVersion: v1
kind: Service
metadata:
  name: tailrace
  labels:
    app.kubernetes.io/name: tailrace
spec:
  selector:
    app.kubernetes.io/name: tailrace
  ports:
    - {name: http, port: 80, targetPort: http}
