<?xml version="1.0" encoding="UTF-8"?>
<!DOCTYPE topology SYSTEM "hwloc2.dtd">
<topology version="2.0">
  <object type="Machine" os_index="0" cpuset="0xff" complete_cpuset="0xff" nodeset="0x3" complete_nodeset="0x3" allowed_cpuset="0xf0" allowed_nodeset="0x3">
    <object type="Package" os_index="0" cpuset="0xf" complete_cpuset="0xf" nodeset="0x1" complete_nodeset="0x1">
      <object type="NUMANode" os_index="0" cpuset="0xf" complete_cpuset="0xf" nodeset="0x1" complete_nodeset="0x1"/>
      <object type="PU" os_index="0" cpuset="0x1" complete_cpuset="0x1" nodeset="0x1" complete_nodeset="0x1"/>
      <object type="PU" os_index="1" cpuset="0x2" complete_cpuset="0x2" nodeset="0x1" complete_nodeset="0x1"/>
      <object type="PU" os_index="2" cpuset="0x4" complete_cpuset="0x4" nodeset="0x1" complete_nodeset="0x1"/>
      <object type="PU" os_index="3" cpuset="0x8" complete_cpuset="0x8" nodeset="0x1" complete_nodeset="0x1"/>
      <object type="Bridge" bridge_type="0-1" depth="0" bridge_pci="0000:[10-12]">
        <object type="Bridge" bridge_type="1-1" depth="1" bridge_pci="0000:[11-11]" pci_busid="0000:10:01.0" pci_type="0604 [10b5:8747] [0000:0000] 00">
          <object type="PCIDev" pci_busid="0000:11:00.0" pci_type="0200 [1d0f:efa1] [0000:0000] 00">
            <object type="OSDev" name="efa0" osdev_type="3"/>
          </object>
          <object type="PCIDev" pci_busid="0000:11:01.0" pci_type="0200 [1d0f:efa1] [0000:0000] 00">
            <object type="OSDev" name="efa1" osdev_type="3"/>
          </object>
          <object type="PCIDev" pci_busid="0000:11:02.0" pci_type="0302 [10de:2330] [0000:0000] 00">
            <object type="OSDev" name="cuda0" osdev_type="5"/>
          </object>
        </object>
        <object type="Bridge" bridge_type="1-1" depth="1" bridge_pci="0000:[12-12]" pci_busid="0000:10:02.0" pci_type="0604 [10b5:8747] [0000:0000] 00">
          <object type="PCIDev" pci_busid="0000:12:00.0" pci_type="0200 [1d0f:efa1] [0000:0000] 00">
            <object type="OSDev" name="efa2" osdev_type="3"/>
          </object>
          <object type="PCIDev" pci_busid="0000:12:01.0" pci_type="0200 [1d0f:efa1] [0000:0000] 00">
            <object type="OSDev" name="efa3" osdev_type="3"/>
          </object>
          <object type="PCIDev" pci_busid="0000:12:02.0" pci_type="0302 [10de:2330] [0000:0000] 00">
            <object type="OSDev" name="cuda1" osdev_type="5"/>
          </object>
        </object>
        <object type="PCIDev" pci_busid="0000:10:03.0" pci_type="0200 [1d0f:ec20] [0000:0000] 00">
          <object type="OSDev" name="eth0" osdev_type="2"/>
        </object>
        <object type="PCIDev" pci_busid="0000:10:04.0" pci_type="0300 [1a03:2000] [0000:0000] 00"/>
      </object>
    </object>
    <object type="Package" os_index="1" cpuset="0xf0" complete_cpuset="0xf0" nodeset="0x2" complete_nodeset="0x2">
      <object type="NUMANode" os_index="1" cpuset="0xf0" complete_cpuset="0xf0" nodeset="0x2" complete_nodeset="0x2"/>
      <object type="PU" os_index="4" cpuset="0x10" complete_cpuset="0x10" nodeset="0x2" complete_nodeset="0x2"/>
      <object type="PU" os_index="5" cpuset="0x20" complete_cpuset="0x20" nodeset="0x2" complete_nodeset="0x2"/>
      <object type="PU" os_index="6" cpuset="0x40" complete_cpuset="0x40" nodeset="0x2" complete_nodeset="0x2"/>
      <object type="PU" os_index="7" cpuset="0x80" complete_cpuset="0x80" nodeset="0x2" complete_nodeset="0x2"/>
      <object type="Bridge" bridge_type="0-1" depth="0" bridge_pci="0000:[80-81]">
        <object type="Bridge" bridge_type="1-1" depth="1" bridge_pci="0000:[81-81]" pci_busid="0000:80:01.0" pci_type="0604 [10b5:8747] [0000:0000] 00">
          <object type="PCIDev" pci_busid="0000:81:00.0" pci_type="0200 [1d0f:efa1] [0000:0000] 00">
            <object type="OSDev" name="efa4" osdev_type="3"/>
          </object>
          <object type="PCIDev" pci_busid="0000:81:01.0" pci_type="0200 [1d0f:efa1] [0000:0000] 00">
            <object type="OSDev" name="efa5" osdev_type="3"/>
          </object>
          <object type="PCIDev" pci_busid="0000:81:02.0" pci_type="0302 [10de:2330] [0000:0000] 00"/>
          <object type="PCIDev" pci_busid="0000:81:03.0" pci_type="0302 [10de:2330] [0000:0000] 00"/>
          <object type="OSDev" name="cuda2" osdev_type="5"/>
          <object type="OSDev" name="cuda3" osdev_type="5"/>
        </object>
        <object type="PCIDev" pci_busid="0000:80:02.0" pci_type="0207 [15b3:1021] [0000:0000] 00">
          <object type="OSDev" name="ib0" osdev_type="2"/>
          <object type="OSDev" name="mlx5_0" osdev_type="3"/>
        </object>
      </object>
    </object>
  </object>
</topology>
