apiVersion: v2
name: agentstated
description: Streams coding agents' state from pods to S3, and restores it into new ones
version: 0.1.0
appVersion: 0.1.0
# Native sidecars are on by default from 1.29, and appArmorProfile exists from 1.30.
kubeVersion: ">=1.30.0-0"
