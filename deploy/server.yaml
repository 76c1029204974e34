# A Service, a Route and a NetworkPolicy for a server that Client.serve has started on a RayCluster's head.
# Put your cluster's name in both selectors, and run: oc apply -f deploy/server.yaml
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
---
# OpenShift AI puts a policy around a Ray cluster that keeps the router from this port. Policies add up, and this one
# lets it in. Leave it out where 'oc get networkpolicy' shows none for the head, as it would then shut out all else.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: raybatch
spec:
  podSelector:
    matchLabels:
      ray.io/cluster: my-cluster
      ray.io/node-type: head
  policyTypes: [Ingress]
  ingress:
    - ports:
        - port: 8000
      from:
        - namespaceSelector:
            matchLabels:
              policy-group.network.openshift.io/ingress: ""
        - namespaceSelector: # a router on the host's network
            matchLabels:
              policy-group.network.openshift.io/host-network: ""
