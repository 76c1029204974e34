# A Service and an OpenShift Route for a server that Client.serve has started on a RayCluster's head.
# Put your cluster's name in the selector, and run: oc apply -f deploy/server.yaml
apiVersion: v1
kind: Service
metadata:
  name: raybatch
spec:
  selector:
    ray.io/cluster: my-cluster
    ray.io/node-type: head
  ports:
    - name: http
      port: 8000
      targetPort: 8000
---
apiVersion: route.openshift.io/v1
kind: Route
metadata:
  name: raybatch
  annotations:
    haproxy.router.openshift.io/timeout: 600s # the default of 30 seconds would cut long answers off
spec:
  to:
    kind: Service
    name: raybatch
  port:
    targetPort: http
  tls:
    termination: edge
    insecureEdgeTerminationPolicy: Redirect
