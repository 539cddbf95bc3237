"""What cells mean: numbers, dates, booleans and missing values, as people write them."""
