"""A throwaway Airflow home that keeps the real one out of reach."""
