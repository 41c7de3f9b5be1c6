# Puts the driver into the stacks of real adapters, and takes it out. Load devices.ps1 first.

# Windows loads only one file named ibbus.sys, and the other three fail the whole stack without
# interfaces that only Mellanox's has.
$MellanoxFilters = 'ibbus', 'ndfltr', 'WinVerbs', 'WinMad'
# Has a value "Filters OWNER" for each list that was changed, and the service's "Start".
$SavedKey = 'HKLM:\SOFTWARE\ibbus'
$ClassesKey = 'HKLM:\SYSTEM\CurrentControlSet\Control\Class'
$BootStart, $DemandStart = 0, 3

# The devices that the filter's INF matches.
function Get-Card([string] $Package) {
    $models = Get-Content -LiteralPath (Join-Path $Package ibbus-filter.inf) | Where-Object { $_ -like '%Filter%*' }
    $ids = @($models | ForEach-Object { ($_ -split ',')[1].Trim() })
    Get-PnpDevice -PresentOnly | Where-Object { @($_.HardwareID) + @($_.CompatibleID) | Where-Object { $_ -in $ids } }
}

# The owner of a list of upper filters is a device's instance ID, or a class's GUID.
function Get-FilterOwner([object[]] $Cards) {
    $Cards | ForEach-Object { $_.InstanceId; $_.ClassGuid } | Where-Object { $_ } | Sort-Object -Unique
}

function Read-FilterList([string] $Owner) {
    if ($Owner -like '{*') { Get-RegistryValue "$ClassesKey\$Owner" UpperFilters } else { Get-DeviceProperty $Owner UpperFilters }
}

function Write-FilterList([string] $Owner, [string[]] $Filters) {
    if ($Owner -notlike '{*') {
        [IbbusSetup]::SetUpperFilters($Owner, $Filters)
    } elseif ($Filters) {
        Write-RegistryValue "$ClassesKey\$Owner" UpperFilters MultiString $Filters
    } else {
        Remove-ItemProperty -LiteralPath "$ClassesKey\$Owner" -Name UpperFilters
    }
}

function Write-RegistryValue([string] $Key, [string] $Name, [string] $Type, [object] $Value) {
    if (-not (Test-Path -LiteralPath $Key)) { $null = New-Item -Path $Key }
    $null = New-ItemProperty -LiteralPath $Key -Name $Name -PropertyType $Type -Value $Value -Force
}

function Get-FilterProblem([string] $Package, [bool] $MayReplace) {
    $cards = @(Get-Card $Package)
    if (-not $cards) { return 'This machine has no adapter that ibbus-filter.inf names. Leave out -Filter for a software adapter.' }
    Get-DeviceProblem $cards.InstanceId | ForEach-Object { "$_ The card must work first; uninstall.ps1 undoes an earlier attempt." }
    foreach ($owner in Get-FilterOwner $cards) {
        $found = @(Read-FilterList $owner | Where-Object { $_ -in $MellanoxFilters })
        if ($found -and -not $MayReplace) {
            "$owner has the upper filters $($found -join ', '), with which this driver would fail the card. " +
            '-ReplaceFilters takes them out until uninstall.ps1, and with them NetworkDirect, WinVerbs and WinMad.'
        }
    }
    foreach ($user in Get-ServiceDevice ibbus) {
        if ($user -notin $cards.InstanceId) {
            "Mellanox's own ibbus.sys also serves $user, which ibbus-filter.inf does not name. Disable that device."
        }
    }
}

# Returns pnputil's exit codes.
function Invoke-DeviceRestart([string[]] $InstanceIds) {
    foreach ($device in $InstanceIds) {
        # pnputil fails for a device that already waits for Windows to restart.
        if (Get-DeviceProperty $device IsRebootRequired) {
            $RestartRequired
        } else {
            Invoke-Program pnputil.exe /restart-device, $device -Accept 0, $RestartRequired
        }
    }
}

# Each setting is saved before it changes, so that uninstall.ps1 can follow a run that was cut short.
function Disable-MellanoxFilter([object[]] $Cards) {
    foreach ($owner in Get-FilterOwner $Cards) {
        $filters = @(Read-FilterList $owner)
        if ($filters | Where-Object { $_ -in $MellanoxFilters }) {
            Write-RegistryValue $SavedKey "Filters $owner" MultiString ([string[]] $filters)
            Write-FilterList $owner @($filters | Where-Object { $_ -notin $MellanoxFilters })
        }
    }
    # A boot-start driver is loaded whether or not a device needs it.
    if ((Get-RegistryValue "$ServicesKey\ibbus" Start) -eq $BootStart) {
        Write-RegistryValue $SavedKey Start DWord $BootStart
        Write-RegistryValue "$ServicesKey\ibbus" Start DWord $DemandStart
    }
}

# Puts back what Disable-MellanoxFilter took, once no package adds our filter. Returns pnputil's exit codes.
function Restore-MellanoxFilter {
    if (-not (Test-Path -LiteralPath $SavedKey)) { return }
    $saved = Get-ItemProperty -LiteralPath $SavedKey | ForEach-Object { $_.PSObject.Properties }
    $known = @(Get-PnpDevice | ForEach-Object InstanceId)
    $owners = @(foreach ($list in $saved | Where-Object Name -Like 'Filters *') {
            $owner = $list.Name -replace '^Filters '
            if ($owner -like '{*' -or $owner -in $known) {
                # A filter that has been added or removed since is somebody else's decision.
                $present = @(Read-FilterList $owner)
                $kept = @($list.Value | Where-Object { $_ -in $MellanoxFilters -or $_ -in $present })
                Write-FilterList $owner ($kept + @($present | Where-Object { $_ -notin $kept }))
                $owner
            }
        })
    $saved | Where-Object Name -EQ Start | ForEach-Object { Write-RegistryValue "$ServicesKey\ibbus" Start DWord $_.Value }

    # While our image is loaded, Mellanox's could not be, and a restart would fail the card.
    $cards = Get-PnpDevice -PresentOnly | Where-Object { $_.InstanceId -in $owners -or $_.ClassGuid -in $owners }
    if (Wait-Unload ibbusrs) { Invoke-DeviceRestart @($cards | ForEach-Object InstanceId) } else { $RestartRequired }
    Remove-Item -LiteralPath $SavedKey
}

# Returns pnputil's exit codes.
function Uninstall-FilterPackage([string] $Package) {
    $filters = @(Get-DriverPackage | Where-Object OriginalFileName -Like '*\ibbus-filter.inf')
    foreach ($filter in $filters) {
        Invoke-Program pnputil.exe /delete-driver, $filter.Driver, /uninstall -Accept 0, $RestartRequired
    }
    # A software adapter shares the service, whose file was in the folder that has just gone.
    if ($filters -and (Get-BusDevice) -and [IbbusSetup]::UpdateDriver($HardwareId, (Join-Path $Package ibbus.inf))) { $RestartRequired }
}

# A card whose driver has no verbs of WinOFED's version starts all the same, with no adapter.
function Assert-RealAdapter([string] $Package) {
    $listing = & (Join-Path $Package vstat.exe)
    if (-not (@($listing) -match 'node_guid=(?!021b:)')) {
        throw "The card started, but vstat shows no adapter of it. Its driver must offer WinOFED 3.2's verbs, version 2.7."
    }
}

# Returns whether Windows must restart first. After a failure the cards have their own stacks again.
function Install-Filter([string] $Package, [long] $Mark) {
    $cards = @(Get-Card $Package)
    try {
        Disable-MellanoxFilter $cards
        $results = @(
            # Windows keeps the extension that it has, unless the other is newer.
            Uninstall-FilterPackage $Package
            Invoke-DeviceRestart $cards.InstanceId
        )
        if ($RestartRequired -in $results -or -not (Wait-Unload ibbus)) { return $true }
        # This one only names the cards' children.
        try { $null = Invoke-Program pnputil.exe /add-driver, (Join-Path $Package ibbus.inf) } catch { throw "$_`n$CatalogAdvice" }
        $inf = Join-Path $Package ibbus-filter.inf
        if (Invoke-Program pnputil.exe /add-driver, $inf, /install -Accept 0, $RestartRequired) { return $true }
        Assert-Started $cards.InstanceId $Mark
        Assert-RealAdapter $Package
        $false
    } catch {
        $failure = $_
        $results = @(Uninstall-FilterPackage $Package; Restore-MellanoxFilter)
        $advice = if ($RestartRequired -in $results) { ' Run uninstall.ps1, and restart Windows to finish.' }
        throw "$failure`nThe filter is out again, and the card has its own filters back.$advice"
    }
}
