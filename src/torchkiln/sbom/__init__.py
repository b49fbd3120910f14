"""Writes an image's packages as a CycloneDX SBOM, and scans an SBOM for vulnerabilities."""
