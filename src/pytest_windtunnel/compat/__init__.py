"""The only package that imports Airflow. Every difference between its versions lives here."""
