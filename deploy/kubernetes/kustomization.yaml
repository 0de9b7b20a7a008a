apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - deployment.yaml
  - service.yaml
  - disruption-budget.yaml
  # Remove this line on a cluster without the Prometheus Operator.
  - pod-monitor.yaml
images:
  - name: tailrace
    newName: registry.example.com/tailrace
