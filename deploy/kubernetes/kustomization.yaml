apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - deployment.yaml
  - service.yaml
  - disruption-budget.yaml
  # Remove this line on a cluster without the Prometheus Operator.
  - pod-monitor.yaml
  # To scale on load, uncomment this line, and remove `replicas` from deployment.yaml.
  # - autoscaler.yaml
images:
  - name: tailrace
    newName: registry.example.com/tailrace
