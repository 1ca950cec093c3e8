"""Throwaway servers, fault injection and waiting, for tests, benchmarks and chaos runs."""
