@timeStamps true
@targetLabel true
@data
(0,1.5),(1,2):0.5
(2024-01-31 14:30:00,3):-1
