# Optional. Needs an adapter that serves tailrace_saturation as a pod metric. See docs/kubernetes.md.
# For prometheus-adapter, the rule is:
#   - seriesQuery: 'tailrace_saturation{namespace!="",pod!=""}'
#     resources:
#       overrides: {namespace: {resource: namespace}, pod: {resource: pod}}
#     metricsQuery: 'avg by (<<.GroupBy>>) (avg_over_time(<<.Series>>{<<.LabelMatchers>>}[1m]))'
# A capped caller's waiting requests count too, so a batch job can add pods, up to maxReplicas.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: tailrace
spec:
  scaleTargetRef:
    apiVersion: apps/v1
    kind: Deployment
    name: tailrace
  minReplicas: 2
  maxReplicas: 8
  metrics:
    - type: Pods
      pods:
        metric:
          name: tailrace_saturation
        # Seven tenths of the slots, which leaves room for the minutes that a new pod takes to load.
        target:
          type: AverageValue
          averageValue: 700m
  behavior:
    # The queue stays long while a model loads, and must not order more pods for the same backlog.
    scaleUp:
      stabilizationWindowSeconds: 60
      policies:
        - {type: Pods, value: 2, periodSeconds: 300}
    scaleDown:
      stabilizationWindowSeconds: 900
      policies:
        - {type: Pods, value: 1, periodSeconds: 300}
