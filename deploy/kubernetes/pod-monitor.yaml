# Needs the Prometheus Operator.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: tailrace
spec:
  # Gives job="tailrace", which the TailraceDown alert selects.
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels:
      app.kubernetes.io/name: tailrace
  podMetricsEndpoints:
    - {port: admin, path: /metrics, interval: 15s}
